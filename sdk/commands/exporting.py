"""`export`: a source model, or an exported one, to a calibrated ONNX file."""

from collections.abc import Sequence
from itertools import islice

from typing_extensions import Unpack

from edgecal.exporters.deploy.options import FrozenKeywords, frozen_options
from edgecal.exporters.options import GraphKeywords, GraphOptions
from edgecal.exporters.pipeline import RANGE_FRAMES, ModelFiles, build_graph, write_model
from edgecal.runtime.calibration.calibrator import Calibrator, load_calibrator
from edgecal.runtime.common.files import PathLike, read_bytes
from edgecal.runtime.common.keywords import check_keywords, pick_options
from edgecal.runtime.common.outputs import Outputs
from edgecal.runtime.common.reports import Report
from edgecal.runtime.engine.reference import reference_path
from edgecal.runtime.formats.inspection import describe_model
from edgecal.runtime.formats.spec import ModelSpec
from edgecal.runtime.frames.images import Frame
from edgecal.runtime.frames.sources import Frames
from edgecal.sdk.datasets import open_frames
from edgecal.sdk.datasets.options import LabelOptions


class ExportKeywords(GraphKeywords, FrozenKeywords):
    pass


def export(
    model: PathLike,
    output: PathLike,
    *,
    calibrator: PathLike | Calibrator | None = None,
    regressor: PathLike | None = None,
    images: PathLike | Sequence[Frame] | None = None,
    overwrite: bool = False,
    **options: Unpack[ExportKeywords],
) -> Report:
    """`options` are `GraphOptions` and, with `frozen`, `FrozenOptions`. `images` serve INT8 and `verify`."""
    check_keywords("export", options, ExportKeywords)
    fixed, graph_options = frozen_options(options), pick_options(GraphOptions, options)
    outputs = Outputs([model, calibrator, regressor, images], overwrite)
    files = ModelFiles.claim(outputs, output)
    loaded = None if calibrator is None else load_calibrator(calibrator)
    predictor = None if regressor is None else read_bytes(regressor, "regressor")
    frames = _frames(images)
    exported = build_graph(model, graph_options, frames)
    files = files.with_reference(outputs, exported.spec)
    spec = write_model(exported, files, calibrator=loaded, regressor=predictor, frozen=fixed, images=frames)
    return Report({"output": str(output), **describe_model(spec)}, export_notes(output, spec, bool(frames)))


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
    if spec.profile.builds_engine:
        content = "some of your images" if own_images else "made-up frames"
        notes.append(
            f"Wrote {reference_path(output)}, which holds {content}. Copy it to the device for 'build'."
        )
    return notes


def _frames(images: PathLike | Sequence[Frame] | None) -> Sequence[Frame]:
    if images is None or (isinstance(images, Sequence) and not isinstance(images, str)):
        return images or []
    source = open_frames(images, LabelOptions())[0]
    if isinstance(source, Frames):
        return list(source.frames)
    step = max((source.count or 0) // RANGE_FRAMES, 1)
    return [item.frame for item in islice(source, 0, step * RANGE_FRAMES, step)]
