"""`export`: a source model, or an exported one, to a calibrated ONNX file."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from edgecal.exporters.deploy.options import FrozenKeywords, frozen_options
from edgecal.exporters.options import GraphKeywords, GraphOptions
from edgecal.exporters.pipeline import RANGE_FRAMES, ModelFiles, build_graph, write_model
from edgecal.runtime.calibration.calibrator import Calibrator, load_calibrator
from edgecal.runtime.common.files import PathLike, read_bytes
from edgecal.runtime.common.keywords import check_keywords, pick_options
from edgecal.runtime.common.outputs import Outputs
from edgecal.runtime.engine.reference import reference_path
from edgecal.runtime.formats.descriptions import describe_model
from edgecal.runtime.formats.spec import ModelSpec
from edgecal.runtime.formats.text_encoder import encoder_path
from edgecal.runtime.frames.images import Frame
from edgecal.runtime.frames.sources import Frames
from edgecal.sdk.datasets import open_frames
from edgecal.sdk.datasets.options import LabelOptions


class ExportKeywords(GraphKeywords, FrozenKeywords):
    pass


@dataclass(frozen=True)
class Export:
    """What `export` wrote."""

    output: Path
    spec: ModelSpec
    """The model's description of itself: target, precision, classes and calibrator."""
    own_images: bool
    """Whether a reference file beside it, if there is one, holds the user's images."""

    @property
    def data(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {"output": str(self.output), **describe_model(self.spec)}


def export(
    model: PathLike,
    output: PathLike,
    *,
    calibrator: PathLike | Calibrator | None = None,
    regressor: PathLike | None = None,
    images: PathLike | Sequence[Frame] | None = None,
    overwrite: bool = False,
    **options: Unpack[ExportKeywords],
) -> Export:
    """Write one ONNX file that takes a frame and gives calibrated detections.

    Args:
        model: A detector's ONNX file, a checkpoint (.pt, .pth, a transformers folder or a name on the
            Hugging Face hub), or a model that edgecal exported.
        output: The file to write; its name ends in .onnx.
        calibrator: The one to build in. A source gets its input size, unless `input_size` is given.
        regressor: A file for the model to carry, so that it can adapt.
        images: Frames, a folder, a video or a data set, for INT8's ranges and for `verify`.
        overwrite: Replace files that are not earlier outputs of the same kind.
        **options: The fields of `GraphOptions` and, with `frozen=True`, of `FrozenOptions`.

    Returns:
        The output's path and description.

    Raises:
        EdgecalError: The model cannot be read, the calibrator is another detector's, an output would
            replace a file of the user's, or the new graph does not give the source's results.
        TypeError: A keyword is unknown.
    """
    check_keywords("export", options, ExportKeywords)
    fixed, graph_options = frozen_options(options), pick_options(GraphOptions, options)
    outputs = Outputs([model, calibrator, regressor, images], overwrite)
    files = ModelFiles.claim(outputs, output)
    loaded = None if calibrator is None else load_calibrator(calibrator)
    predictor = None if regressor is None else read_bytes(regressor, "regressor")
    frames = _frames(images, outputs)
    fitted_size = loaded.identity.input_size if loaded and loaded.identity else None
    exported = build_graph(model, graph_options, frames, outputs=outputs, usual_size=fitted_size)
    files = files.with_reference(outputs, exported.spec)
    spec = write_model(exported, files, calibrator=loaded, regressor=predictor, frozen=fixed, images=frames)
    return Export(Path(output), spec, own_images=bool(frames))


def render_export(result: Export) -> list[str]:
    return export_notes(result.output, result.spec, result.own_images)


def export_notes(output: PathLike, spec: ModelSpec, own_images: bool) -> list[str]:
    kind = f"{'a frozen' if spec.frozen else 'an'} {spec.precision.upper()} model"
    scores = "Its scores are raw, since it has no calibrator."
    if spec.calibrator:
        scores = f"Its scores are calibrated by the method '{spec.calibrator.method}'."
    notes = [f"Wrote {output}: {kind} for the {spec.target} target (head: {spec.head}). {scores}"]
    if spec.calibrator and spec.calibrator.identity is None:
        notes.append(
            "The calibrator came from a results file, so it is unverified: only its class names were checked."
        )
    if spec.prompts and not spec.frozen and encoder_path(output).is_file():
        notes.append(f"{encoder_path(output)} encodes new prompts. Keep it beside the model.")
    if spec.profile.builds_engine:
        content = "some of your images" if own_images else "made-up frames"
        notes.append(
            f"Wrote {reference_path(output)}, which holds {content}. Copy it to the device for 'build'."
        )
    return notes


def _frames(images: PathLike | Sequence[Frame] | None, outputs: Outputs) -> Sequence[Frame]:
    if images is None or (isinstance(images, Sequence) and not isinstance(images, str)):
        outputs.protect(images or [])
        return images or []
    source, dataset = open_frames(images, LabelOptions())
    outputs.protect(dataset.files if dataset else [])
    if isinstance(source, Frames):
        outputs.protect(source.frames)
        return list(source.frames)
    step = max((source.count or 0) // RANGE_FRAMES, 1)
    return [item.frame for item in islice(source, 0, step * RANGE_FRAMES, step)]
