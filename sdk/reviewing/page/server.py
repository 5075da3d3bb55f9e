"""Serving a session's questions to the page, while a thread scans the footage."""

import os
import sys
import threading
import webbrowser
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import lru_cache
from importlib import resources
from typing import Any

import cv2
import msgspec
import numpy as np
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from edgecal.runtime.common.files import decode_json
from edgecal.runtime.errors import EdgecalError, Incomplete
from edgecal.runtime.frames.images import load_picture
from edgecal.runtime.server.access import guarded, json_response
from edgecal.runtime.server.addresses import is_loopback, listen, url_of
from edgecal.runtime.server.listening import make_server
from edgecal.sdk.reviewing.answers import Answer, StoredFrame
from edgecal.sdk.reviewing.footage import as_jpeg
from edgecal.sdk.reviewing.questions import MORE_ANSWERS
from edgecal.sdk.reviewing.session import Session

# The page holds the pictures of this many questions, so that the next one is there at once.
_AHEAD = 4
_LONGEST_SIDE, _JPEG_QUALITY = 1280, 88
# The enlarged view is this many times the box's longer side, and at least this many pixels.
_ZOOM_FACTOR, _LEAST_ZOOM = 1.9, 96
_MOST_BODY_BYTES = 1024
# A stalled camera must not hold up the end.
_SECONDS_FOR_LAST_FRAME = 5
# Pictures of a site must not be kept by a browser, nor the buttons framed by another page.
_PRIVATE = {"Cache-Control": "no-store", "Content-Security-Policy": "frame-ancestors 'none'"}


class _Reply(msgspec.Struct, forbid_unknown_fields=True):
    question: int
    correct: bool | None


def serve_page(
    session: Session,
    scanning: Iterator[None],
    next_command: str,
    host: str,
    port: int,
    token: str | None,
    open_browser: bool,
) -> None:
    """Returns when the person finishes, or at Ctrl-C. An error of the scan is raised then."""
    token = token or os.environ.get("EDGECAL_TOKEN")
    failures: list[Exception] = []

    def finish() -> None:
        server.should_exit = True

    def scan() -> None:
        try:
            for _ in scanning:
                pass
        except Exception as error:
            failures.append(error)
        # With nothing to ask, the terminal says why. Otherwise the frames so far still serve.
        if (failures or not session.answered) and not session.upcoming(1):
            finish()

    server = make_server(ReviewPage(session, next_command, token, finish).app)
    scanner = threading.Thread(target=scan, daemon=True)
    with listen(host, port, token) as listener:
        url = url_of(host, listener)
        print(f"Answer at {url} (Ctrl-C stops; every answer is saved at once)", file=sys.stderr, flush=True)
        scanner.start()
        if open_browser and is_loopback(host) and _has_display():
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        try:
            with suppress(KeyboardInterrupt):
                server.run([listener])
        finally:
            session.stop()
            scanner.join(_SECONDS_FOR_LAST_FRAME)
    for failure in failures:
        if isinstance(failure, EdgecalError) and session.answered:
            raise Incomplete(f"{failure} The {session.answered} answers so far are saved.") from failure
        raise failure


def _has_display() -> bool:
    """Without one, Python would start a text browser in the very terminal that shows the address."""
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))


class ReviewPage:
    def __init__(
        self, session: Session, next_command: str, token: str | None, finish: Callable[[], None]
    ) -> None:
        self._session, self._next_command, self._finish = session, next_command, finish
        self._pixels = lru_cache(_AHEAD)(lambda frame: load_picture(session.picture(frame)).pixels)
        self.app = Starlette(
            routes=[
                Route("/", _page),
                Route("/state", guarded(self._state, token)),
                Route("/picture/{question:int}/{view}", guarded(self._picture, token)),
                Route("/answer", guarded(self._answer, token), methods=["POST"]),
                Route("/undo", guarded(self._undo, token), methods=["POST"]),
                Route("/more", guarded(self._more, token), methods=["POST"]),
                Route("/finish", guarded(self._close, token), methods=["POST"]),
            ]
        )

    async def _state(self, _: Request) -> Response:
        return json_response(await run_in_threadpool(self._described), headers=_PRIVATE)

    async def _answer(self, request: Request) -> Response:
        body = b""
        async for piece in request.stream():
            if len(body := body + piece) > _MOST_BODY_BYTES:
                raise HTTPException(413, f"An answer takes at most {_MOST_BODY_BYTES} bytes.")
        reply = decode_json(body, _Reply, "The answer")
        if not await run_in_threadpool(self._session.answer, reply.question, reply.correct):
            raise HTTPException(409, "That question was already answered, perhaps in another window.")
        return await self._state(request)

    async def _undo(self, request: Request) -> Response:
        await run_in_threadpool(self._session.undo)
        return await self._state(request)

    async def _more(self, request: Request) -> Response:
        self._session.wanted = max(self._session.wanted, self._session.answered + MORE_ANSWERS)
        return await self._state(request)

    async def _close(self, _: Request) -> Response:
        self._finish()
        return json_response({})

    async def _picture(self, request: Request) -> Response:
        drawn, view = self._session.pending(request.path_params["question"]), request.path_params["view"]
        if drawn is None or view not in ("frame", "zoom"):
            raise HTTPException(404, "There is no such question, or it has been answered.")
        content = await run_in_threadpool(self._jpeg, drawn, view == "zoom")
        return Response(content, headers=_PRIVATE, media_type="image/jpeg")

    def _jpeg(self, drawn: Answer, zoomed: bool) -> bytes:
        pixels = self._pixels(drawn.frame)
        if zoomed:
            left, top, right, bottom = _zoom(drawn, self._session.stored.frames[drawn.frame])
            pixels = pixels[top:bottom, left:right]
        if (scale := _LONGEST_SIDE / max(pixels.shape)) < 1:
            size = [max(round(side * scale), 1) for side in pixels.shape[1::-1]]
            pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
        return as_jpeg(pixels, _JPEG_QUALITY)

    def _described(self) -> dict[str, Any]:
        """All that the page is told. No score is among it, nor the chance, which would betray it."""
        session = self._session
        # Read first: a scan that ends meanwhile must not look like one that ended with no question.
        scanning = session.scanning

        def question(number: int, drawn: Answer) -> dict[str, Any]:
            frame = session.stored.frames[drawn.frame]
            shown = {"class_name": drawn.class_name, "xyxy": drawn.xyxy, "rivals": drawn.rivals}
            views = {"frame": (0, 0, frame.width, frame.height), "zoom": _zoom(drawn, frame)}
            return {"number": number, "image": frame.name, "views": views} | shown

        certainty = session.certainty
        return {
            "questions": [question(item.number, item.answer) for item in session.upcoming(_AHEAD)],
            "answered": session.answered,
            "wanted": session.wanted,
            "can_undo": session.can_undo,
            "frames": len(session.stored.frames),
            "scanning": scanning,
            "certainty": certainty and asdict(certainty) | {"pays": certainty.pays},
            "more": MORE_ANSWERS,
            "next_command": self._next_command,
        }


async def _page(_: Request) -> Response:
    """Open to all, since it holds nothing of the footage and is where a token is typed."""
    folder = resources.files("edgecal.sdk.reviewing.page")
    page, script = (folder.joinpath(name).read_text("utf-8") for name in ("page.html", "page.js"))
    return HTMLResponse(f"{page}<script>{script}</script></html>", headers=_PRIVATE)


def _zoom(drawn: Answer, frame: StoredFrame) -> tuple[int, int, int, int]:
    """A square around the box, moved and cut to lie inside the frame."""
    low, high = np.reshape(drawn.xyxy, (2, 2))
    size = np.array([frame.width, frame.height])
    sides = np.minimum(max(_ZOOM_FACTOR * (high - low).max(), _LEAST_ZOOM), size).astype(int)
    left, top = np.clip((low + high - sides) / 2, 0, size - sides).astype(int).tolist()
    return left, top, left + int(sides[0]), top + int(sides[1])
