"""`serve`: checking the address, opening the model and running the web application."""

import ipaddress
import socket
import sys

from edgecal.runtime.common.files import PathLike
from edgecal.runtime.detector import Detector
from edgecal.runtime.errors import EdgecalError, needs_extra


def serve(
    model: PathLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    calibrator: PathLike | None = None,
    adapt: bool = False,
    backend: str | None = None,
    threads: int | None = None,
    **limits: int,
) -> None:
    """Serve until interrupted. `limits` are `max_bytes`, `max_pixels` and `max_queue`."""
    if not token and not is_loopback(host):
        raise EdgecalError(
            f"Other machines could reach {host or 'every address'}, so set a token in EDGECAL_TOKEN."
        )
    with needs_extra("serve", "'serve'"):
        import uvicorn

        from edgecal.runtime.server.web import Limits, Service
    with Detector(model, backend=backend, threads=threads, adapt=adapt) as detector:
        app = Service(detector, Limits(**limits), token, calibrator).app
        try:
            listener = socket.create_server(
                (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
            )
        except OSError as error:
            raise EdgecalError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from error
        with listener:
            address = f"[{host}]" if ":" in host else host
            print(
                f"Serving {model} at http://{address}:{listener.getsockname()[1]}",
                file=sys.stderr,
                flush=True,
            )
            uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False)).run([listener])


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
