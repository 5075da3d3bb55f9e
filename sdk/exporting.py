"""`export`: a source model, or an exported one, to a calibrated ONNX file."""

from collections.abc import Sequence
from dataclasses import fields
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from edgecal.exporters.options import FrozenOptions, GraphOptions
from edgecal.exporters.pipeline import RANGE_FRAMES, build_graph, write_model
from edgecal.runtime.calibrator import Calibrator, load_calibrator
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.files import PathLike, check_output, read_bytes
from edgecal.runtime.images import Frame
from edgecal.runtime.inspection import describe_model
from edgecal.runtime.reference import reference_path
from edgecal.runtime.reports import Report
from edgecal.runtime.sources import Frames
from edgecal.runtime.spec import ModelSpec
from edgecal.sdk.datasets import open_frames

Options = TypeVar("Options")


def export(
    model: PathLike,
    output: PathLike,
    *,
    calibrator: PathLike | Calibrator | None = None,
    regressor: PathLike | None = None,
    images: PathLike | Sequence[Frame] | None = None,
    frozen: bool = False,
    **options: Any,
) -> Report:
    """`options` are `GraphOptions` and, with `frozen`, `FrozenOptions`. `images` serve INT8 and `verify`."""
    fixed = frozen_options(frozen, options)
    graph_options = GraphOptions(**options)
    check_model_output(output, model, regressor)
    loaded = None if calibrator is None else load_calibrator(calibrator)
    predictor = None if regressor is None else read_bytes(regressor, "regressor")
    frames = _frames(images)
    exported = build_graph(model, graph_options, frames)
    spec = write_model(exported, output, calibrator=loaded, regressor=predictor, frozen=fixed, images=frames)
    return Report({"output": str(output), **describe_model(spec)}, export_notes(output, spec, bool(frames)))


def take_options(kind: type[Options], options: dict[str, Any]) -> Options:
    """Move the entries that belong to the dataclass `kind` out of `options`."""
    taken = {field.name: options.pop(field.name, None) for field in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in taken.items() if value is not None})


def frozen_options(frozen: bool, options: dict[str, Any]) -> FrozenOptions | None:
    fixed = take_options(FrozenOptions, options)
    if not frozen and fixed != FrozenOptions():
        raise EdgecalError(
            "--frame-size, --threshold, --batch and --input-format describe a frozen model. Add --frozen."
        )
    return fixed if frozen else None


def check_model_output(output: PathLike, *inputs: PathLike | None) -> None:
    if Path(output).suffix != ".onnx":
        raise EdgecalError(f"The model's name must end in .onnx; got {output}.")
    check_output(output, *inputs)


def export_notes(output: PathLike, spec: ModelSpec, own_images: bool) -> list[str]:
    state = (
        "no calibrator, so raw scores"
        if spec.calibrator is None
        else f"calibrated by '{spec.calibrator.method}'"
    )
    notes = [
        f"Wrote {output}: {spec.target}, {spec.precision}{', frozen' * spec.frozen}; "
        f"head: {spec.head}; {state}."
    ]
    if spec.calibrator and spec.calibrator.identity is None:
        notes.append(
            "The calibrator came from a results file, so it is unverified: only its class names were checked."
        )
    if spec.target == "tensorrt":
        content = "some of your images" if own_images else "made-up frames"
        notes.append(
            f"Wrote {reference_path(output)}, which holds {content}. Copy it to the device for 'build'."
        )
    return notes


def _frames(images: PathLike | Sequence[Frame] | None) -> Sequence[Frame]:
    if images is None or (isinstance(images, Sequence) and not isinstance(images, str)):
        return images or []
    source = open_frames(images)[0]
    if isinstance(source, Frames):
        return list(source.frames)
    step = max((source.count or 0) // RANGE_FRAMES, 1)
    return [item.frame for item in islice(source, 0, step * RANGE_FRAMES, step)]
