"""The public call, and the file that it writes."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from edgecal.exporters.options import GraphOptions
from edgecal.runtime.common import kinds
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.outputs import Outputs
from edgecal.runtime.common.reports import Block, Table
from edgecal.runtime.diagnostics.hardware import describe_machine
from edgecal.runtime.engine import nvidia
from edgecal.runtime.engine.reference import Reference
from edgecal.runtime.engine.verification import Verdict
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.vocabulary import Classes
from edgecal.runtime.frames.images import load_picture
from edgecal.runtime.frames.patterns import pattern_frames
from edgecal.runtime.frames.sources import open_source
from edgecal.sdk.demo.scenes import make_scene
from edgecal.sdk.gpucheck import defaults, models
from edgecal.sdk.gpucheck.schedule import Schedule, Step

KIND = kinds.json_kind("GPU check", "gpu-check")
VERSION = 1
_MADE_UP_SIZE = (720, 1280)


@dataclass(frozen=True, kw_only=True)
class GpuCheck:
    """What `check_gpu` found. `data` is also the content of its file."""

    output: Path
    model: str
    machine: dict[str, str]
    seconds: float
    steps: tuple[Step, ...]

    @property
    def verdict(self) -> Verdict:
        """Unverified if nothing failed, but some step did not run."""
        statuses = {step.status for step in self.steps}
        return "failed" if "failed" in statuses else "unverified" if "not run" in statuses else "passed"

    @property
    def data(self) -> dict[str, Any]:
        return {
            "format": "edgecal.gpu-check",
            "version": VERSION,
            "verdict": self.verdict,
            "model": self.model,
            "machine": self.machine,
            "seconds": self.seconds,
            "steps": [asdict(step) for step in self.steps],
        }


def check_gpu(
    model: PathLike | None = None,
    output: PathLike = defaults.FILE,
    *,
    images: PathLike | None = None,
    classes: Classes | None = None,
    max_prompts: int | None = None,
    text_embeddings: PathLike | None = None,
    text_model: str | None = None,
    frames: int = defaults.FRAMES,
    minutes: float = defaults.MINUTES,
    overwrite: bool = False,
) -> GpuCheck:
    """Build and verify an engine at each precision, swap its tables and prompts, run a crowd, and time it.

    Args:
        model: A source model, or one exported for tensorrt, which is tried at its own precision only.
            By default the demo's detector, which needs no download.
        output: The JSON file.
        images: A source of frames to try; by default they are made up.
        classes: As for `export`.
        max_prompts: As for `export`. Without it, a given model's prompts are not swapped.
        text_embeddings: As for `export`.
        text_model: As for `export`.
        frames: How many frames each timing takes the median of.
        minutes: No step is begun that is likely to end after this long.
        overwrite: Replace a file that is not an earlier check.

    Returns:
        Each step's status and figures, and a `verdict`. A step that fails does not stop the others.

    Raises:
        EdgecalError: If TensorRT or CUDA does not start, or an input or the output is refused.
    """
    if frames < 1 or not minutes > 0:
        raise EdgecalError(f"Expected at least one frame and some minutes; got {frames} and {minutes}.")
    options = GraphOptions(
        classes=classes, max_prompts=max_prompts, text_embeddings=text_embeddings, text_model=text_model
    )
    if model is None and options.given():
        raise EdgecalError("The options about prompts describe a model of yours. Name it, or leave them out.")
    outputs = Outputs([model, images, classes, text_embeddings], overwrite)
    file = outputs.claim(output, KIND)
    tensorrt, gpu = nvidia.describe(nvidia.load_tensorrt()), nvidia.current_gpu()
    machine = describe_machine() | {"builder": tensorrt, "gpu": str(gpu or "none")}
    with tempfile.TemporaryDirectory() as folder:
        source, options = (model, options) if model else models.open_vocabulary_demo(Path(folder))
        pixels = _frames(images, made_for_demo=model is None)
        schedule = Schedule(source, options, pixels, frames, Path(folder), minutes * 60, outputs)
        try:
            schedule.run(has_gpu=gpu is not None)
        finally:
            # Even an interrupted check has something to tell.
            name = Path(model).name if model else "the demo's detector"
            result = GpuCheck(
                output=file.path,
                model=name,
                machine=machine,
                seconds=schedule.elapsed,
                steps=tuple(schedule.steps),
            )
            if schedule.steps:
                file.write(json.dumps(result.data, indent=1).encode() + b"\n")
    return result


def render_gpu_check(check: GpuCheck) -> Iterator[Block]:
    rows = [[step.precision, step.name, step.status, step.summary] for step in check.steps]
    title = f"{check.model} with {check.machine['builder']}; GPU: {check.machine['gpu']}"
    yield Table(title, ["Precision", "Step", "Result", ""], rows)
    yield f"Verdict: {check.verdict}, after {check.seconds:.0f} s. Wrote {check.output}."


def _frames(images: PathLike | None, made_for_demo: bool) -> list[np.ndarray]:
    if images is not None:
        return [load_picture(item.frame).pixels for item in islice(open_source(images), Reference.FRAMES)]
    if made_for_demo:
        return [make_scene(seed).pixels for seed in range(Reference.FRAMES)]
    return pattern_frames(*_MADE_UP_SIZE, Reference.FRAMES)
