"""Running a web application so that silent connections cannot lock others out."""

import asyncio
import time

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

# With a temporary file each, and a backlog's worth more, these stay under the usual limit of 1,024 files.
MOST_CONNECTIONS = 256
_BACKLOG = 256
SILENT_SECONDS = 10.0
_SECONDS_TO_SHUT_DOWN = 5


def make_server(app: ASGIApp) -> uvicorn.Server:
    """Start it with `run([listener])`. Setting `should_exit` stops it."""
    config = uvicorn.Config(
        app,
        http=_Connection,
        ws="none",
        backlog=_BACKLOG,
        log_level="error",
        access_log=False,
        timeout_graceful_shutdown=_SECONDS_TO_SHUT_DOWN,
    )
    return uvicorn.Server(config)


class _Connection(H11Protocol):
    """uvicorn waits for ever for a request's headers, and accepts until the process runs out of files."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._last_heard = time.monotonic()
        self._header_deadline = self.loop.call_later(SILENT_SECONDS, self._close_if_idle)
        if len(self.connections) > MOST_CONNECTIONS:
            self._make_room()

    def data_received(self, data: bytes) -> None:
        self._last_heard = time.monotonic()
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._header_deadline.cancel()
        self._header_deadline = self.loop.call_later(SILENT_SECONDS, self._close_if_idle)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._header_deadline.cancel()
        super().connection_lost(exc)

    def _has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _awaits_answer(self) -> bool:
        return self._has_request() and not self.cycle.more_body

    def _close_if_idle(self) -> None:
        if not self._has_request():
            self.transport.abort()

    def _make_room(self) -> None:
        """Drop the connection that has kept us waiting longest. That is the new one only if no other has."""
        waited_for = [
            connection
            for connection in self.connections
            if isinstance(connection, _Connection)
            and not connection._awaits_answer()
            and not connection.transport.is_closing()
        ]
        min(waited_for, key=lambda connection: connection._last_heard).transport.abort()
