"""Engines, and timing on the device."""

from typing import Any

import click

from edgecal.sdk.commandline.common import (
    BACKEND,
    COUNT,
    CUTOFF,
    JSON,
    MODEL,
    call,
    command,
    option,
    output,
    show_report,
    together,
)

VERIFY_IMAGES = option("--images", "Check on these frames instead of the reference file's.", metavar="SOURCE")


@command
@together(MODEL, output("The engine."), option("--workspace workspace_mib", "In MiB. [1024]", COUNT))
@together(option("--timing-cache", "[beside the engine]", metavar="FILE"), VERIFY_IMAGES, JSON)
def build(as_json: bool = False, **options: Any) -> None:
    """Build and verify a TensorRT engine. Exits with 3 if unverified, 4 if it failed the check."""
    show_report(call("runtime.build", options), as_json)


@command
@together(MODEL, click.argument("engine"), VERIFY_IMAGES, JSON)
def verify(as_json: bool = False, **options: Any) -> None:
    """Check an engine against ONNX Runtime. Exits with 4 if they disagree."""
    show_report(call("runtime.verify", options), as_json)


@command
@together(MODEL, option("--images", "Time these frames instead of made-up ones.", metavar="SOURCE"))
@together(option("--frames", "[200]", COUNT), option("--warmup", "[20]", int), CUTOFF)
@together(option("--baseline", "The same export with --no-calibration.", metavar="MODEL"), BACKEND, JSON)
def bench(as_json: bool = False, **options: Any) -> None:
    """Measure latency, throughput, start-up and memory."""
    show_report(call("runtime.bench", options), as_json)


COMMANDS = (
    build,
    verify,
    bench,
)
