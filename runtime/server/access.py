"""Who may use one of edgecal's pages or routes, and how a refusal is answered."""

import hmac
from collections.abc import Awaitable, Callable, Mapping

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from edgecal.runtime.engine.nvidia import CudaError
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.frames.images import ImageTooLarge
from edgecal.runtime.server.addresses import is_loopback

Handler = Callable[[Request], Awaitable[Response]]


def guarded(handler: Handler, token: str | None) -> Handler:
    """`handler` behind the rules on access, with its errors answered as `{"error": ...}`."""

    async def respond(request: Request) -> Response:
        try:
            if token:
                _check_token(request, token)
            else:
                _check_origin(request)
            return await handler(request)
        except HTTPException as error:
            return json_response({"error": error.detail}, error.status_code, error.headers)
        except ImageTooLarge as error:
            return json_response({"error": str(error)}, 413)
        except CudaError as error:
            return json_response({"error": str(error)}, 500)
        except EdgecalError as error:
            return json_response({"error": str(error)}, 400)

    return respond


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def _check_token(request: Request, token: str) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not given:
        advice = "This server needs a token. Send it as 'Authorization: Bearer TOKEN'."
        raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})
    if not hmac.compare_digest(given.encode("latin-1"), token.encode()):
        advice = "That token is wrong. Use the one that the server was started with, in EDGECAL_TOKEN."
        raise HTTPException(401, advice, {"WWW-Authenticate": 'Bearer error="invalid_token"'})


def _check_origin(request: Request) -> None:
    """Without a token, a page from another site must not reach us through the user's browser."""
    host = request.headers.get("host", "")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if not is_loopback(name) or request.headers.get("origin", f"http://{host}") != f"http://{host}":
        raise HTTPException(403, "Without a token, only this machine's own pages and programs are served.")
