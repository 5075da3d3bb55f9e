"""The HTTP interface: detections, health, the model's description, metrics and a page to try it on."""

import asyncio
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass
from importlib import resources
from pathlib import Path
from typing import IO

import cv2
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from edgecal.runtime.common.files import PathLike, decode_json
from edgecal.runtime.detector import Detector
from edgecal.runtime.formats.descriptions import describe_model
from edgecal.runtime.frames.images import Picture
from edgecal.runtime.server.access import Handler, guarded, json_response
from edgecal.runtime.server.metrics import Metrics
from edgecal.runtime.server.reloading import Reloader
from edgecal.runtime.server.uploads import Limits, Uploads, busy

_PARAMETERS = ("threshold", "classes", "one_label", "source", "preview")
_PREVIEW_SIDE = 1280
_LONGEST_SOURCE_NAME = 200
_MOST_PROMPT_BYTES = 1 << 20


@dataclass(frozen=True)
class _Query:
    threshold: str | None
    classes: list[str] | None
    one_label: bool
    source: str | None
    preview: bool

    @classmethod
    def of(cls, given: QueryParams) -> "_Query":
        if unknown := given.keys() - _PARAMETERS:
            raise HTTPException(400, f"Expected one of {', '.join(_PARAMETERS)}; got {min(unknown)!r}.")
        if len(given.get("source", "")) > _LONGEST_SOURCE_NAME:
            raise HTTPException(400, f"A source's name may have at most {_LONGEST_SOURCE_NAME} characters.")

        def is_on(name: str) -> bool:
            return given.get(name, "").lower() in ("1", "true", "yes")

        classes = given["classes"].split(",") if "classes" in given else None
        return cls(given.get("threshold"), classes, is_on("one_label"), given.get("source"), is_on("preview"))


class Service:
    def __init__(
        self, detector: Detector, limits: Limits, token: str | None, calibrator: PathLike | None
    ) -> None:
        self._detector, self._limits, self._token = detector, limits, token
        self._reloader = None if calibrator is None else Reloader(detector, Path(calibrator))
        self._uploads, self._queued = Uploads(limits), 0
        self._metrics = Metrics(detector, lambda: self._queued)
        # One worker decodes while the other holds the detector.
        self._workers = ThreadPoolExecutor(2)
        page = resources.files("edgecal.runtime.server").joinpath("page.html").read_text("utf-8")
        routes = [
            Route("/", lambda _: HTMLResponse(page)),
            Route("/health", self._health),
            Route("/model", self._counted(self._model)),
            Route("/metrics", self._counted(self._prometheus)),
            Route("/detect", self._counted(self._detect), methods=["POST"]),
            Route("/prompts", self._counted(self._prompts), methods=["PUT", "POST"]),
        ]
        self.app = Starlette(routes=routes, lifespan=self._lifespan)

    def _counted(self, handler: Handler) -> Handler:
        respond = guarded(handler, self._token)

        async def counted(request: Request) -> Response:
            response = await respond(request)
            self._metrics.requests.labels(response.status_code).inc()
            return response

        return counted

    async def _detect(self, request: Request) -> Response:
        start, query = time.perf_counter(), _Query.of(request.query_params)
        # Only a whole upload takes a place in the queue, so that stalled ones cannot fill it.
        async with self._uploads.received(request) as file:
            if self._queued >= self._limits.max_queue:
                raise busy()
            self._queued += 1
            try:
                answer = await asyncio.get_running_loop().run_in_executor(
                    self._workers, self._answer, file, query
                )
            finally:
                self._queued -= 1
        self._metrics.latency.observe(time.perf_counter() - start)
        return answer

    def _answer(self, file: IO[bytes], query: _Query) -> Response:
        detector = self._detector
        with self._uploads.decoded(file, detector.spec.identity.decode_size) as picture:
            ready = detector.prepare(picture)
            preview = {"preview": _preview(picture)} if query.preview else {}
            del picture
        found = detector(
            ready, query.threshold, classes=query.classes, one_label=query.one_label, source=query.source
        )
        if found.truncated:
            self._metrics.truncated.inc()
        answer = {"size": ready.size, "truncated": found.truncated, "detections": found.to_records()}
        return json_response(answer | preview)

    async def _prompts(self, request: Request) -> Response:
        async with self._uploads.received(request) as file:
            # A list is always words. Text could name one of this machine's files.
            words = decode_json(
                file.read(_MOST_PROMPT_BYTES), list[str], 'The list of prompts, such as ["cat"],'
            )
        await asyncio.get_running_loop().run_in_executor(self._workers, self._detector.set_prompts, words)
        return await self._model(request)

    async def _health(self, _: Request) -> Response:
        return json_response({"status": "ok", "calibrator_stale": self._reload_error() is not None})

    async def _model(self, request: Request) -> Response:
        detector = self._detector
        drift = await asyncio.to_thread(detector.drift, request.query_params.get("source"))
        state = {
            "backend": detector.backend,
            "calibrator_error": self._reload_error(),
            "drift": asdict(drift),
            "adaptation": asdict(detector.adaptation),
            "limits": asdict(self._limits),
        }
        return json_response(describe_model(detector.spec) | state)

    async def _prometheus(self, _: Request) -> Response:
        text = await asyncio.to_thread(generate_latest, self._metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    def _reload_error(self) -> str | None:
        return self._reloader.error if self._reloader else None

    @asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        watching = None
        if self._reloader:
            watch = self._reloader.watch(lambda outcome: self._metrics.reloads.labels(outcome).inc())
            watching = asyncio.create_task(watch)
        try:
            yield
        finally:
            if watching:
                watching.cancel()
            self._workers.shutdown()


def _preview(picture: Picture) -> bytes:
    """The image as the detector saw it. A browser reads fewer formats, and may turn one differently."""
    pixels = picture.pixels
    scale = min(_PREVIEW_SIDE / max(pixels.shape[:2]), 1)
    size = [max(round(side * scale), 1) for side in pixels.shape[1::-1]]
    return cv2.imencode(".jpg", cv2.resize(pixels, size, interpolation=cv2.INTER_AREA))[1].tobytes()
