"""`serve`: opening the model and running the web application."""

import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from edgecal.runtime.common import defaults
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.detector import Detector
from edgecal.runtime.errors import needs_extra
from edgecal.runtime.server.addresses import check_address, listen, url_of

if TYPE_CHECKING:
    from edgecal.runtime.prompts.switching import AnyPrompts


def serve(
    model: PathLike,
    *,
    host: str = defaults.HOST,
    port: int = defaults.PORT,
    token: str | None = None,
    prompts: "AnyPrompts | None" = None,
    calibrator: PathLike | None = None,
    adapt: bool = False,
    max_bytes: int = defaults.MAX_UPLOAD_BYTES,
    max_pixels: int = defaults.MAX_UPLOAD_PIXELS,
    max_queue: int = defaults.MAX_QUEUE,
    backend: str | None = None,
    threads: int | None = None,
) -> None:
    """Serve detections over HTTP until interrupted.

    Args:
        model: An exported model or an engine.
        host: The address to listen on. Any but loopback needs a `token`.
        port: The port; 0 takes a free one.
        token: What clients must send as `Authorization: Bearer TOKEN`.
        prompts: The prompts to start with, for a model exported with `max_prompts`.
        calibrator: A file whose tables take the place of the model's own, and are reloaded when it changes.
        adapt: As `Detector` takes it, and so are `backend` and `threads`.
        max_bytes: The most bytes of one upload.
        max_pixels: The most pixels of one image.
        max_queue: How many images may wait before the answer is "busy".

    Raises:
        EdgecalError: The model or calibrator cannot be used, or the address is taken or needs a token.
    """
    check_address(host, token)
    with needs_extra("serve", "'serve'"):
        from edgecal.runtime.server.listening import make_server
        from edgecal.runtime.server.uploads import Limits
        from edgecal.runtime.server.web import Service
    with Detector(model, backend=backend, threads=threads, adapt=adapt, prompts=prompts) as detector:
        app = Service(detector, Limits(max_bytes, max_pixels, max_queue), token, calibrator).app
        # uvicorn raises the signal again once it has shut down, and that is a server's normal end.
        with listen(host, port, token) as listener, suppress(KeyboardInterrupt):
            print(f"Serving {model} at {url_of(host, listener)}", file=sys.stderr, flush=True)
            make_server(app).run([listener])
