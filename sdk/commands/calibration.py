"""`calibrate`: export, collect, fit and report in one call."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from edgecal.exporters.deploy.options import FrozenKeywords, frozen_options
from edgecal.exporters.options import GraphKeywords, GraphOptions
from edgecal.exporters.pipeline import ModelFiles, build_graph, temporary_export, write_model
from edgecal.runtime.common import kinds
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.keywords import check_keywords, pick_options
from edgecal.runtime.common.outputs import Outputs
from edgecal.runtime.common.reports import Block
from edgecal.runtime.common.stopping import stoppable, uninterrupted
from edgecal.runtime.detector import Detector
from edgecal.runtime.formats.run import Run
from edgecal.runtime.formats.spec import ModelSpec
from edgecal.sdk.commands.collection import common_shape, crowding_notes
from edgecal.sdk.commands.exporting import export_notes
from edgecal.sdk.commands.fitting import Fit, FitKeywords, FitOptions, fit_run
from edgecal.sdk.datasets import load_dataset, open_frames
from edgecal.sdk.datasets.options import LabelKeywords, LabelOptions
from edgecal.sdk.labelcheck import check_labels
from edgecal.sdk.labelcheck.options import CheckKeywords, CheckOptions
from edgecal.sdk.reports.rendering import render_findings, write_report
from edgecal.sdk.runs.collecting import Collection

_BESIDE_THE_MODEL = {
    "run": (".run.npz", kinds.RUN),
    "calibrator": (".calibrator.json", kinds.CALIBRATOR),
    "report": (".report.html", kinds.REPORT),
}


class CalibrateKeywords(LabelKeywords, CheckKeywords, FitKeywords, GraphKeywords, FrozenKeywords):
    pass


@dataclass(frozen=True)
class Calibration:
    """What `calibrate` did."""

    fit: Fit
    model: ModelSpec
    files: dict[str, str]
    """The paths of the "model", "run", "calibrator" and "report"."""
    notes: tuple[str, ...]
    """On the export and the collection. Those on the fit are in its report."""

    @property
    def data(self) -> dict[str, Any]:
        data = self.fit.data
        return data | {"files": self.files, "notes": [*data["notes"], *self.notes]}


def calibrate(
    model: PathLike,
    dataset: PathLike,
    output: PathLike,
    *,
    backend: str | None = None,
    threads: int | None = None,
    overwrite: bool = False,
    **options: Unpack[CalibrateKeywords],
) -> Calibration:
    """Write a calibrated model, and beside it the run, the calibrator and the HTML report.

    Until the fit has succeeded, no earlier file changes. What was collected is kept in a folder beside
    the run, so the same call with mended labels or other fitting options does not run the model again.

    Args:
        model: A source model, a checkpoint, a hub name, or an exported model to calibrate again.
        dataset: Labelled images, or the answers file of `review`.
        output: The calibrated model, an .onnx file.
        backend: As `Detector` takes it, for collecting; and so is `threads`.
        overwrite: Replace files that are not earlier outputs of the same kind.
        **options: The fields of `LabelOptions`, `CheckOptions`, `FitOptions`, `GraphOptions` and, with
            `frozen=True`, `FrozenOptions`.

    Returns:
        The fit with its figures on held-out images, and the files that were written.

    Raises:
        EdgecalError: The model cannot be exported, the labels are too few or do not match the
            detections, or a file cannot be read or written.
    """
    check_keywords("calibrate", options, CalibrateKeywords)
    frozen, fit_options = frozen_options(options), pick_options(FitOptions, options)
    graph_options, label_options = pick_options(GraphOptions, options), pick_options(LabelOptions, options)
    check_options = pick_options(CheckOptions, options)
    outputs = Outputs([model, dataset, label_options.class_map, fit_options.prior], overwrite)
    model_files = ModelFiles.claim(outputs, output)
    beside = {
        name: outputs.claim(Path(output).with_suffix(suffix), kind)
        for name, (suffix, kind) in _BESIDE_THE_MODEL.items()
    }
    data = load_dataset(dataset, label_options)
    outputs.protect(data.files)
    frame_size = frozen.frame_size if frozen else common_shape(data.image_sizes)
    exported = build_graph(model, graph_options, data.image_paths, outputs=outputs, frame_size=frame_size)
    model_files = model_files.with_reference(outputs, exported.spec)

    with (
        stoppable(),
        temporary_export(exported) as plain,
        Detector(plain, backend=backend, threads=threads, monitor=False) as detector,
    ):
        frames = open_frames(data, label_options)[0]
        collection = Collection(detector, frames, data, label_options.class_map, beside["run"])
        run = collection.finish()
    run = check_labels(run, check_options, dataset=data, outputs=outputs, beside=output)
    fitted = fit_run(run, fit_options)

    notes = tuple(_collection_notes(run, exported.spec))
    if graph_options.input_size is None:
        notes += tuple(_input_size_notes(exported.spec, exported.source_size))
    with stoppable(), uninterrupted():
        spec = write_model(
            exported, model_files, calibrator=fitted.calibrator, frozen=frozen, images=data.image_paths
        )
        fitted.calibrator.save(beside["calibrator"])
        run.save(beside["run"])
        write_report(beside["report"], fitted.report, notes)
    collection.discard_parts()
    files = {"model": str(output)} | {name: str(file) for name, file in beside.items()}
    return Calibration(fitted, spec, files, notes)


def render_calibration(result: Calibration, details: bool = False) -> Iterator[Block]:
    yield from render_findings(result.fit.report, details)
    yield from result.notes
    yield from export_notes(result.files["model"], result.model, own_images=True)
    yield f"Beside it: {', '.join(Path(result.files[name]).name for name in _BESIDE_THE_MODEL)}."


def _input_size_notes(spec: ModelSpec, source_size: tuple[int, int] | None) -> Iterator[str]:
    height, width = spec.identity.input_size
    if source_size is not None and source_size != (height, width):
        saved = 1 - height * width / (source_size[0] * source_size[1])
        yield (
            f"All frames have one shape, so the input is {height}x{width} (height x width), which spares "
            f"the {saved:.0%} of the work that went on padding. For frames of other shapes too, "
            f"calibrate with --input-size {source_size[0]}x{source_size[1]}."
        )


def _collection_notes(run: Run, spec: ModelSpec) -> Iterator[str]:
    yield from crowding_notes(run)
    if spec.profile.builds_engine and run.info.backend == "ort-cpu":
        yield "These figures are simulated: the TensorRT export ran on a CPU. 'collect' also takes an engine."
