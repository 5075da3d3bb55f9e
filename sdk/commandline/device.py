"""On the device: engines, timing, and checking the machine."""

import sys

import click

from edgecal.runtime.common import defaults
from edgecal.sdk.commandline.common import (
    BACKEND,
    COUNT,
    CUTOFF,
    JSON,
    MODEL,
    OVERWRITE,
    command,
    option,
    output,
    show,
    together,
)
from edgecal.sdk.gpucheck import defaults as gpu_check

EXIT_STATUS = {"passed": 0, "unverified": 3, "failed": 4}
VERIFY_IMAGES = option("--images", "Check on these frames instead of the reference file's.", metavar="SOURCE")
WORKSPACE = option(
    "--workspace workspace_mib", f"The most MiB that a layer may use. [{defaults.WORKSPACE_MIB}]", COUNT
)


@command
@together(MODEL, output("The engine."), WORKSPACE)
@option("--timing-cache", "Makes the next build quicker. [beside the engine]", metavar="FILE")
@together(VERIFY_IMAGES, OVERWRITE, JSON)
def build(
    model: str,
    output: str,
    workspace_mib: int = defaults.WORKSPACE_MIB,
    timing_cache: str | None = None,
    images: str | None = None,
    overwrite: bool = False,
    as_json: bool = False,
) -> None:
    """Build and verify a TensorRT engine. Exits with 3 if unverified, 4 if it failed the check."""
    from edgecal.runtime.engine import building

    built = building.build(
        model,
        output,
        workspace_mib=workspace_mib,
        timing_cache=timing_cache,
        images=images,
        overwrite=overwrite,
    )
    show(built, building.render_build, as_json)
    sys.exit(EXIT_STATUS[built.verdict])


@command
@together(MODEL, click.argument("engine"), VERIFY_IMAGES, JSON)
def verify(model: str, engine: str, images: str | None = None, as_json: bool = False) -> None:
    """Check that an engine detects what its model does. Exits with 4 if not."""
    from edgecal.runtime.engine import verification

    result = verification.verify(model, engine, images=images)
    show(result, verification.render_verification, as_json)
    sys.exit(EXIT_STATUS[result.verdict])


@command
@together(MODEL, option("--images", "Time these frames instead of made-up ones.", metavar="SOURCE"))
@option("--frames", f"How many frames to time. [{defaults.BENCH_FRAMES}]", COUNT)
@option("--warmup", f"How many to run first, untimed. [{defaults.BENCH_WARMUP}]", int)
@together(CUTOFF, option("--baseline", "The same export with --no-calibration.", metavar="MODEL"))
@together(BACKEND, JSON)
def bench(
    model: str,
    images: str | None = None,
    frames: int = defaults.BENCH_FRAMES,
    warmup: int = defaults.BENCH_WARMUP,
    threshold: str | None = None,
    baseline: str | None = None,
    backend: str | None = None,
    threads: int | None = None,
    as_json: bool = False,
) -> None:
    """Measure latency, throughput, start-up and memory."""
    from edgecal.runtime.diagnostics import timing

    timings = timing.bench(
        model,
        images=images,
        frames=frames,
        warmup=warmup,
        threshold=threshold,
        backend=backend,
        threads=threads,
        baseline=baseline,
    )
    show(timings, timing.render_timings, as_json)


@command
@JSON
def doctor(as_json: bool = False) -> None:
    """Check this machine, and say how to mend each problem. Exits with 4 if there is one."""
    from edgecal.runtime.diagnostics.doctor import doctor, render_diagnosis

    diagnosis = doctor()
    show(diagnosis, render_diagnosis, as_json)
    sys.exit(EXIT_STATUS["passed" if diagnosis.healthy else "failed"])


@command
@click.argument("model", required=False)
@option("-o --output", f"The JSON file. [{gpu_check.FILE}]", metavar="PATH")
@option("--images", "Try these frames instead of made-up ones.", metavar="SOURCE")
@together(option("--classes", "As for export."), option("--max-prompts", "As for export.", COUNT))
@option("--text-embeddings", "As for export.", metavar="FILE")
@option("--text-model", "As for export.", metavar="NAME")
@option("--frames", f"How many frames each timing takes. [{gpu_check.FRAMES}]", COUNT)
@option("--minutes", f"Leave out the steps that would end later. [{gpu_check.MINUTES:g}]", float)
@together(OVERWRITE, JSON)
def check_gpu(
    model: str | None = None,
    output: str = gpu_check.FILE,
    images: str | None = None,
    classes: str | None = None,
    max_prompts: int | None = None,
    text_embeddings: str | None = None,
    text_model: str | None = None,
    frames: int = gpu_check.FRAMES,
    minutes: float = gpu_check.MINUTES,
    overwrite: bool = False,
    as_json: bool = False,
) -> None:
    """Try the GPU path on MODEL or the demo's. Exits with 3 if a step did not run, 4 if one failed."""
    from edgecal.sdk.gpucheck import checking

    check = checking.check_gpu(
        model,
        output,
        images=images,
        classes=classes,
        max_prompts=max_prompts,
        text_embeddings=text_embeddings,
        text_model=text_model,
        frames=frames,
        minutes=minutes,
        overwrite=overwrite,
    )
    show(check, checking.render_gpu_check, as_json)
    sys.exit(EXIT_STATUS[check.verdict])


COMMANDS = (build, verify, bench, doctor, check_gpu)
