"""Taking uploads in with bounded memory, so that neither large nor stalled ones can lock others out."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile
from typing import IO

from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from edgecal.runtime.common import defaults
from edgecal.runtime.frames.images import ImageTooLarge, Picture, decode_image, header_of
from edgecal.runtime.server.listening import SILENT_SECONDS

_UPLOAD_SECONDS = 30
# The rest of an upload waits in a temporary file.
_BYTES_IN_MEMORY = 256 << 10
# An image may take this much to decode, per pixel of the limit: enough for 16-bit colour.
_DECODING_BYTES_PER_PIXEL = 6
# Images that take more are decoded one at a time.
_SHARED_DECODING_BYTES = 24 << 20
_IN_REQUEST = "in the request"


@dataclass(frozen=True)
class Limits:
    max_bytes: int = defaults.MAX_UPLOAD_BYTES
    max_pixels: int = defaults.MAX_UPLOAD_PIXELS
    max_queue: int = defaults.MAX_QUEUE


def busy() -> HTTPException:
    return HTTPException(503, "busy", {"Retry-After": "1"})


class _Form(MultiPartParser):
    spool_max_size = max_file_size = _BYTES_IN_MEMORY


class Uploads:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._bytes_on_disk = 0
        self._large = threading.Lock()

    @asynccontextmanager
    async def received(self, request: Request) -> AsyncIterator[IO[bytes]]:
        """The body, or the one file of a form."""
        if int(request.headers.get("content-length", 0)) > self._limits.max_bytes:
            raise self._too_large()
        spooled: list[int] = []
        chunks = self._chunks(request, spooled)
        try:
            if request.headers.get("content-type", "").startswith("multipart/form-data"):
                file = await _one_file(request, chunks)
            else:
                file = await _whole_body(chunks)
            with file:
                file.seek(0)
                yield file
        finally:
            self._bytes_on_disk -= sum(spooled)

    @contextmanager
    def decoded(self, file: IO[bytes], enough: int) -> Iterator[Picture]:
        """Call it from a worker, and drop the picture before the block ends: a large one holds a lock."""
        length = file.seek(0, 2)
        file.seek(0)
        needed = header_of(file, _IN_REQUEST, self._limits.max_pixels).decoding_bytes
        most = _DECODING_BYTES_PER_PIXEL * max(self._limits.max_pixels, defaults.MAX_UPLOAD_PIXELS)
        if needed > most:
            raise ImageTooLarge(
                f"The image {_IN_REQUEST} would take {needed >> 20} MiB to decode, and {most >> 20} are "
                "allowed. Shrink it, or send it as a plain JPEG or PNG."
            )
        with self._large if needed + length > _SHARED_DECODING_BYTES else nullcontext():
            file.seek(0)
            yield decode_image(file.read(), _IN_REQUEST, enough, self._limits.max_pixels)

    async def _chunks(self, request: Request, spooled: list[int]) -> AsyncIterator[bytes]:
        """`spooled` gathers what this upload adds to the bytes on disk."""
        deadline, length, stream = time.monotonic() + _UPLOAD_SECONDS, 0, request.stream()
        while True:
            wait = min(SILENT_SECONDS, deadline - time.monotonic())
            try:
                chunk = await asyncio.wait_for(anext(stream), wait)
            except StopAsyncIteration:
                return
            except (asyncio.TimeoutError, ClientDisconnect) as error:
                reason = f"The upload paused for {SILENT_SECONDS:g} s, or took over {_UPLOAD_SECONDS} s."
                raise HTTPException(408, reason, {"Connection": "close"}) from error
            length += len(chunk)
            if length > self._limits.max_bytes:
                raise self._too_large()
            if length > _BYTES_IN_MEMORY:
                if self._bytes_on_disk > 2 * self._limits.max_queue * self._limits.max_bytes:
                    raise busy()
                self._bytes_on_disk += len(chunk)
                spooled.append(len(chunk))
            yield chunk

    def _too_large(self) -> HTTPException:
        return HTTPException(
            413, f"The upload has more than {self._limits.max_bytes:,} bytes. Shrink the image."
        )


async def _whole_body(chunks: AsyncIterator[bytes]) -> IO[bytes]:
    file = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115 (the caller closes it)
    try:
        async for chunk in chunks:
            file.write(chunk)
    except BaseException:
        file.close()
        raise
    return file


async def _one_file(request: Request, chunks: AsyncIterator[bytes]) -> IO[bytes]:
    try:
        form = await _Form(request.headers, chunks, max_files=1, max_fields=0).parse()  # type: ignore[arg-type]
    except (MultiPartException, ValueError) as error:
        raise HTTPException(400, f"Expected a form with one file and nothing else: {error}") from error
    for part in form.values():
        if not isinstance(part, str):
            return part.file
    raise HTTPException(400, "The form holds no file. Send the image as its one file, or as the body.")
