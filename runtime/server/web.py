"""The HTTP interface: detections, health, the model's description, metrics and a page to try it on."""

import asyncio
import hmac
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import msgspec
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    generate_latest,
)
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from edgecal.runtime.common.files import PathLike
from edgecal.runtime.detector import Detector
from edgecal.runtime.engine.nvidia import CudaError
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.inspection import describe_calibrator, describe_model
from edgecal.runtime.frames.images import ImageTooLarge, decode_image
from edgecal.runtime.server.serving import is_loopback

Handler = Callable[[Request], Awaitable[Response]]
_UPLOAD_SECONDS = 30
_SECONDS_PER_LOOK = 0.25
_LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)
log = logging.getLogger("edgecal")


@dataclass(frozen=True)
class Limits:
    max_bytes: int = 32 << 20
    max_pixels: int = 64_000_000
    max_queue: int = 32


class Service:
    def __init__(
        self, detector: Detector, limits: Limits, token: str | None, calibrator: PathLike | None
    ) -> None:
        self._detector, self._limits, self._token = detector, limits, token
        self._calibrator = None if calibrator is None else Path(calibrator)
        self._loaded, self._in_hand = self._file_state(), 0
        self._reload_error: str | None = None
        if calibrator is not None:
            detector.load_calibrator(calibrator)
        # One worker decodes while the other holds the detector.
        self._workers = ThreadPoolExecutor(2)
        self._registry = registry = CollectorRegistry()
        self._requests = Counter(
            "edgecal_requests", "Requests by HTTP status.", ["status"], registry=registry
        )
        self._reloads = Counter(
            "edgecal_calibrator_reloads", "Reloads by outcome.", ["outcome"], registry=registry
        )
        self._latency = Histogram(
            "edgecal_request_seconds", "Of /detect.", buckets=_LATENCY_BUCKETS, registry=registry
        )
        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "queue": ("Requests in hand.", lambda: self._in_hand),
            "drift_alarm": ("1 while the frames have drifted.", lambda: detector.drift().alarm),
            "drift_distance": (
                "From the calibration frames.",
                lambda: detector.drift().distance or float("nan"),
            ),
            "adapting": ("1 while the regressor changes the scores.", lambda: detector.adaptation.active),
        }
        for name, (text, read) in gauges.items():
            Gauge(f"edgecal_{name}", text, registry=registry).set_function(read)
        page = resources.files("edgecal.runtime.server").joinpath("page.html").read_text("utf-8")
        routes = [
            Route("/", lambda _: HTMLResponse(page)),
            Route(
                "/health",
                lambda _: _json({"status": "ok", "calibrator_stale": self._reload_error is not None}),
            ),
            Route("/model", self._guarded(self._model)),
            Route("/metrics", self._guarded(self._metrics)),
            Route("/detect", self._guarded(self._detect), methods=["POST"]),
        ]
        self.app = Starlette(routes=routes, lifespan=self._lifespan)

    def _guarded(self, handler: Handler) -> Handler:
        async def respond(request: Request) -> Response:
            try:
                self._admit(request)
                response = await handler(request)
            except HTTPException as error:
                response = _json({"error": error.detail}, error.status_code, error.headers)
            except EdgecalError as error:
                status = (
                    413 if isinstance(error, ImageTooLarge) else 500 if isinstance(error, CudaError) else 400
                )
                response = _json({"error": str(error)}, status)
            self._requests.labels(response.status_code).inc()
            return response

        return respond

    def _admit(self, request: Request) -> None:
        if self._token:
            given = request.headers.get("authorization", "").encode("latin-1")
            if not hmac.compare_digest(given, f"Bearer {self._token}".encode()):
                raise HTTPException(
                    401, "Send the token as 'Authorization: Bearer TOKEN'.", {"WWW-Authenticate": "Bearer"}
                )
            return
        # Without a token, a page from another site must not reach us through the user's browser.
        host = request.headers.get("host", "")
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if not is_loopback(name) or request.headers.get("origin", f"http://{host}") != f"http://{host}":
            raise HTTPException(
                403, "Without a token, only this machine's own pages and programs are served."
            )

    async def _detect(self, request: Request) -> Response:
        start, query = time.perf_counter(), request.query_params
        if unknown := query.keys() - {"threshold", "classes", "one_label"}:
            raise HTTPException(400, f"Expected threshold, classes or one_label; got {min(unknown)!r}.")
        options = {
            "threshold": query.get("threshold"),
            "classes": query["classes"].split(",") if "classes" in query else None,
            "one_label": query.get("one_label", "").lower() in ("1", "true", "yes"),
        }
        if self._in_hand >= self._limits.max_queue:
            raise HTTPException(503, "busy", {"Retry-After": "1"})
        self._in_hand += 1
        try:
            data = await asyncio.wait_for(self._upload(request), _UPLOAD_SECONDS)
            response = await asyncio.get_running_loop().run_in_executor(
                self._workers, self._answer, data, options
            )
        except (asyncio.TimeoutError, ClientDisconnect) as error:
            raise HTTPException(408, f"The upload stopped, or took over {_UPLOAD_SECONDS} s.") from error
        finally:
            self._in_hand -= 1
        self._latency.observe(time.perf_counter() - start)
        return response

    async def _upload(self, request: Request) -> bytes:
        """The body, or the one file of a form."""
        too_large = HTTPException(413, f"The upload has more than {self._limits.max_bytes:,} bytes.")
        if int(request.headers.get("content-length", 0)) > self._limits.max_bytes:
            raise too_large
        received = 0

        async def counted() -> Any:
            nonlocal received
            message = await request.receive()
            if (received := received + len(message.get("body", b""))) > self._limits.max_bytes:
                raise too_large
            return message

        limited = Request(request.scope, counted)
        if not request.headers.get("content-type", "").startswith("multipart/form-data"):
            return await limited.body()
        try:
            async with limited.form(max_files=1, max_fields=0) as form:
                return b"".join([await part.read() for part in form.values() if not isinstance(part, str)])
        except ValueError as error:
            raise HTTPException(400, f"The form is malformed: {error}") from error

    def _answer(self, data: bytes, options: dict[str, Any]) -> Response:
        enough = self._detector.spec.identity.decode_size
        ready = self._detector.prepare(decode_image(data, "in the request", enough, self._limits.max_pixels))
        return _json({"size": ready.size, "detections": self._detector(ready, **options).to_records()})

    async def _model(self, _: Request) -> Response:
        detector = self._detector
        state = {
            "backend": detector.backend,
            "calibrator": detector.calibrator and describe_calibrator(detector.calibrator),
            "calibrator_error": self._reload_error,
            "drift": asdict(await asyncio.to_thread(detector.drift)),
            "adaptation": asdict(detector.adaptation),
            "limits": asdict(self._limits),
        }
        return _json(describe_model(detector.spec) | state)

    async def _metrics(self, _: Request) -> Response:
        return Response(
            await asyncio.to_thread(generate_latest, self._registry), media_type=CONTENT_TYPE_LATEST
        )

    @asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        watcher = asyncio.create_task(self._watch())
        try:
            yield
        finally:
            watcher.cancel()
            self._workers.shutdown()

    async def _watch(self) -> None:
        while self._calibrator is not None:
            await asyncio.sleep(_SECONDS_PER_LOOK)
            if (state := self._file_state()) != self._loaded:
                self._loaded = state
                try:
                    await asyncio.to_thread(self._detector.load_calibrator, self._calibrator)
                    self._reload_error = None
                except EdgecalError as error:
                    self._reload_error = str(error)
                    log.warning("Keeping the old calibrator. %s", error)
                self._reloads.labels("refused" if self._reload_error else "loaded").inc()

    def _file_state(self) -> tuple[int, ...] | None:
        try:
            state = self._calibrator.stat() if self._calibrator else None
        except OSError:
            return None
        return state and (state.st_ino, state.st_size, state.st_mtime_ns)


def _json(content: object, status: int = 200, headers: Any = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")
