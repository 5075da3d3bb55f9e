"""Running a model over frames."""

from typing import Any

import click

from edgecal.sdk.commandline.common import (
    BACKEND,
    CALIBRATOR,
    COUNT,
    CUTOFF,
    DATASET,
    JSON,
    MODEL,
    Parsed,
    call,
    command,
    flag,
    option,
    output,
    pair,
    show_report,
    together,
)
from edgecal.sdk.commandline.exporting import GRAPH
from edgecal.sdk.commandline.labels import DATA


@command
@together(option("-o --output", "[edgecal-demo]", metavar="DIR"), JSON)
def demo(as_json: bool = False, **options: Any) -> None:
    """Run the whole pipeline on synthetic scenes."""
    show_report(call("sdk.run_demo", options), as_json)


@command
@together(MODEL, DATASET, output("The run, an .npz file."), DATA)
@option("--shard", "Collect only part I of N.", Parsed("I/N", lambda text: pair(text, "/")))
@together(option("--limit", "Stop after this many frames.", COUNT), GRAPH, BACKEND, JSON)
def collect(as_json: bool = False, **options: Any) -> None:
    """Keep a model's raw detections on a data set, or without labels on images or video."""
    from edgecal.runtime.formats.inspection import collection_report

    show_report(collection_report(call("sdk.collect", options), options["output"]), as_json)


@command
@together(MODEL, click.argument("source"), CUTOFF)
@option("--classes", "Keep only these names.", Parsed("a,b,c", lambda text: text.split(",")))
@flag("--one-label", "Keep only the most confident label of each box.")
@option(
    "--jsonl",
    "Write one JSON line per frame. [standard output, unless another output is named]",
    metavar="FILE",
)
@option("--coco", "Write a COCO results file.", metavar="FILE")
@option("--draw", "Write annotated pictures to a folder, or to an .mp4 or .avi file.", metavar="PATH")
@together(option("--limit", "Stop after this many frames.", COUNT), CALIBRATOR)
@together(flag("--adapt", "Let the model's regressor correct for drift."), DATA, BACKEND, JSON)
def detect(as_json: bool = False, **options: Any) -> None:
    """Detect in an image, folder, video, camera, stream or data set."""
    if not any(options.get(name) for name in ("jsonl", "coco", "draw")):
        options["jsonl"] = "-"
    report = call("sdk.detect", options)
    if options.get("jsonl") != "-":
        show_report(report, as_json)


@command
@together(MODEL, option("--host", "[127.0.0.1]"), option("--port", "[8000]", click.IntRange(0, 65535)))
@option("--token", "Needed on any address but loopback. Best set as EDGECAL_TOKEN.", envvar="EDGECAL_TOKEN")
@option("--calibrator", "Use this calibrator, and reload it when it changes.", metavar="FILE")
@flag("--adapt", "Let the model's regressor correct for drift.")
@option("--max-bytes", "Of one upload. [32 MiB]", COUNT)
@option("--max-pixels", "Of one image. [64 million]", COUNT)
@together(option("--max-queue", "Requests in hand before the answer is 'busy'. [32]", COUNT), BACKEND)
def serve(**options: Any) -> None:
    """Serve detections over HTTP."""
    call("runtime.serve", options)


@command
@together(click.argument("path"), JSON)
def inspect(as_json: bool = False, **options: Any) -> None:
    """Describe a model, engine, run, calibrator or regressor."""
    show_report(call("runtime.inspect", options), as_json)


COMMANDS = (
    demo,
    collect,
    detect,
    serve,
    inspect,
)
