"""Running a model over frames."""

from typing import TYPE_CHECKING

import click

from edgecal import runtime, sdk
from edgecal.runtime.common import defaults
from edgecal.sdk.commandline.common import (
    BACKEND,
    CALIBRATOR,
    COUNT,
    CUTOFF,
    DATASET,
    JSON,
    MODEL,
    OVERWRITE,
    Parsed,
    command,
    flag,
    option,
    output,
    pair,
    show,
    together,
)
from edgecal.sdk.commandline.exporting import GRAPH
from edgecal.sdk.commandline.labels import DATA

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from edgecal.sdk.commands.collection import CollectKeywords
    from edgecal.sdk.datasets.options import LabelKeywords

_DEMO_QUESTIONS = 50
LIMIT = option("--limit", "Stop after this many frames.", COUNT)
ADAPT = flag("--adapt", "Let the model's regressor correct for drift.")
PROMPTS = option(
    "--prompts", "For a model exported with --max-prompts: a,b,c, a text file or a file from 'encode'."
)
RECONNECT = option(
    "--reconnect",
    f"How long a camera or stream may be away; inf waits for ever. [{defaults.RECONNECT_SECONDS:g}]",
    click.FloatRange(min=0),
    metavar="SECONDS",
)


@command
@option("-o --output", f"The folder for its files. [{defaults.DEMO_FOLDER}]", metavar="DIR")
@flag("--review", "End in the page of 'edgecal review', to try calibrating without labels.")
@together(OVERWRITE, JSON)
def demo(
    output: str = defaults.DEMO_FOLDER, review: bool = False, overwrite: bool = False, as_json: bool = False
) -> None:
    """Run the whole pipeline on synthetic scenes."""
    result = sdk.run_demo(output, overwrite=overwrite)
    from edgecal.sdk.demo.pipeline import render_demo

    show(result, render_demo, as_json)
    if review:
        from edgecal.sdk.reviewing.command import render_review

        answers = result.folder / "answers.json"
        asked = sdk.review(result.detector, result.frames, answers, _DEMO_QUESTIONS, overwrite=overwrite)
        show(asked, render_review, as_json)


@command
@together(MODEL, DATASET, output("The run, an .npz file."), DATA)
@option("--shard", "Collect only part I of N.", Parsed("I/N", lambda text: pair(text, "/")))
@together(LIMIT, RECONNECT, GRAPH, BACKEND, OVERWRITE, JSON)
def collect(
    model: str,
    dataset: str,
    output: str,
    shard: tuple[int, int] = (1, 1),
    limit: int | None = None,
    reconnect: float = defaults.RECONNECT_SECONDS,
    backend: str | None = None,
    threads: int | None = None,
    overwrite: bool = False,
    as_json: bool = False,
    **options: "Unpack[CollectKeywords]",
) -> None:
    """Keep a model's raw detections on a data set, or without labels on images or video."""
    from edgecal.sdk.commands.collection import Collected, render_collected

    run = sdk.collect(
        model,
        dataset,
        output,
        shard=shard,
        limit=limit,
        reconnect=reconnect,
        backend=backend,
        threads=threads,
        overwrite=overwrite,
        **options,
    )
    show(Collected(run, output), render_collected, as_json)


@command
@together(MODEL, click.argument("sources", nargs=-1, required=True, metavar="SOURCE..."), CUTOFF)
@option("--classes", "Keep only these names.", Parsed("a,b,c", lambda text: text.split(",")))
@flag("--one-label", "Keep only the most confident label of each box.")
@option(
    "--jsonl",
    "Write one JSON line per frame. [standard output, unless another output is named]",
    metavar="FILE",
)
@option("--coco", "Write a COCO results file.", metavar="FILE")
@option("--draw", "Write annotated pictures to a folder, or to an .mp4 or .avi file.", metavar="PATH")
@together(LIMIT, RECONNECT, PROMPTS, CALIBRATOR, ADAPT, DATA, BACKEND, OVERWRITE, JSON)
def detect(
    model: str,
    sources: tuple[str, ...],
    threshold: str | None = None,
    classes: list[str] | None = None,
    one_label: bool = False,
    jsonl: str | None = None,
    coco: str | None = None,
    draw: str | None = None,
    limit: int | None = None,
    reconnect: float = defaults.RECONNECT_SECONDS,
    prompts: str | None = None,
    calibrator: str | None = None,
    adapt: bool = False,
    backend: str | None = None,
    threads: int | None = None,
    overwrite: bool = False,
    as_json: bool = False,
    **options: "Unpack[LabelKeywords]",
) -> None:
    """Detect in images, folders, videos, cameras, streams or a data set."""
    from edgecal.sdk.commands.detection import STANDARD_OUTPUT, render_detected

    if not (jsonl or coco or draw):
        jsonl = STANDARD_OUTPUT
    result = sdk.detect(
        model,
        sources,
        threshold=threshold,
        classes=classes,
        one_label=one_label,
        prompts=prompts,
        calibrator=calibrator,
        adapt=adapt,
        jsonl=jsonl,
        coco=coco,
        draw=draw,
        limit=limit,
        reconnect=reconnect,
        backend=backend,
        threads=threads,
        overwrite=overwrite,
        **options,
    )
    if jsonl != STANDARD_OUTPUT:
        show(result, render_detected, as_json)


@command
@together(MODEL, option("--host", f"The address to listen on. [{defaults.HOST}]"))
@option("--port", f"0 takes a free one. [{defaults.PORT}]", click.IntRange(0, 65535))
@option("--token", "Needed on any address but loopback. Best set as EDGECAL_TOKEN.", envvar="EDGECAL_TOKEN")
@together(
    option("--calibrator", "Use this calibrator, and reload it when it changes.", metavar="FILE"), ADAPT
)
@option("--max-bytes", f"Of one upload. [{defaults.MAX_UPLOAD_BYTES >> 20} MiB]", COUNT)
@option("--max-pixels", f"Of one image. [{defaults.MAX_UPLOAD_PIXELS:,}]", COUNT)
@option("--max-queue", f"Images that may wait before the answer is 'busy'. [{defaults.MAX_QUEUE}]", COUNT)
@together(PROMPTS, BACKEND)
def serve(
    model: str,
    host: str = defaults.HOST,
    port: int = defaults.PORT,
    token: str | None = None,
    prompts: str | None = None,
    calibrator: str | None = None,
    adapt: bool = False,
    max_bytes: int = defaults.MAX_UPLOAD_BYTES,
    max_pixels: int = defaults.MAX_UPLOAD_PIXELS,
    max_queue: int = defaults.MAX_QUEUE,
    backend: str | None = None,
    threads: int | None = None,
) -> None:
    """Serve detections over HTTP."""
    runtime.serve(
        model,
        host=host,
        port=port,
        token=token,
        prompts=prompts,
        calibrator=calibrator,
        adapt=adapt,
        max_bytes=max_bytes,
        max_pixels=max_pixels,
        max_queue=max_queue,
        backend=backend,
        threads=threads,
    )


@command
@together(click.argument("path"), JSON)
def inspect(path: str, as_json: bool = False) -> None:
    """Describe a model, engine, ensemble, run, calibrator or regressor."""
    from edgecal.runtime.formats.inspection import render_inspection

    show(runtime.inspect(path), render_inspection, as_json)


COMMANDS = (demo, collect, detect, serve, inspect)
