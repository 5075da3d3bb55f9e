"""`calibrate`: export, collect, fit and report in one call."""

from pathlib import Path

from typing_extensions import Unpack

from edgecal.exporters.deploy.options import FrozenKeywords, frozen_options
from edgecal.exporters.options import GraphKeywords, GraphOptions
from edgecal.exporters.pipeline import ModelFiles, build_graph, temporary_export, write_model
from edgecal.runtime.common import kinds
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.keywords import check_keywords, pick_options
from edgecal.runtime.common.outputs import Outputs
from edgecal.runtime.common.reports import Report
from edgecal.runtime.formats.inspection import budget_note
from edgecal.sdk.commands.collection import collect
from edgecal.sdk.commands.exporting import export_notes
from edgecal.sdk.commands.fitting import FitKeywords, FitOptions, fit_run
from edgecal.sdk.datasets import load_dataset
from edgecal.sdk.datasets.options import LabelKeywords, LabelOptions
from edgecal.sdk.reports.html_report import write_html


class CalibrateKeywords(LabelKeywords, FitKeywords, GraphKeywords, FrozenKeywords):
    pass


def calibrate(
    model: PathLike,
    dataset: PathLike,
    output: PathLike,
    *,
    backend: str | None = None,
    threads: int | None = None,
    overwrite: bool = False,
    **options: Unpack[CalibrateKeywords],
) -> Report:
    """Write the calibrated model, and beside it the run, the calibrator and the HTML report.

    `options` are those of `FitOptions`, `GraphOptions` and, with `frozen`, `FrozenOptions`.
    """
    check_keywords("calibrate", options, CalibrateKeywords)
    fixed, fit_options = frozen_options(options), pick_options(FitOptions, options)
    graph_options, label_options = pick_options(GraphOptions, options), pick_options(LabelOptions, options)
    outputs = Outputs([model, dataset], overwrite)
    model_files = ModelFiles.claim(outputs, output)
    files = {
        "run": outputs.claim(Path(output).with_suffix(".run.npz"), kinds.RUN),
        "calibrator": outputs.claim(Path(output).with_suffix(".calibrator.json"), kinds.CALIBRATOR),
        "report": outputs.claim(Path(output).with_suffix(".report.html"), kinds.REPORT),
    }
    data = load_dataset(dataset, label_options)
    outputs.protect(data.files)
    exported = build_graph(model, graph_options, data.image_paths)
    model_files = model_files.with_reference(outputs, exported.spec)
    with temporary_export(exported) as plain:
        run = collect(plain, data, files["run"], backend=backend, threads=threads, **vars(label_options))

    fitted = fit_run(run, fit_options)
    spec = write_model(
        exported, model_files, calibrator=fitted.calibrator, frozen=fixed, images=data.image_paths
    )
    fitted.calibrator.save(files["calibrator"])
    notes = [budget_note(run)]
    if spec.profile.builds_engine and run.info.notes["backend"] == "ort-cpu":
        notes.append(
            "These figures are simulated: the TensorRT export ran on a CPU. 'collect' also takes an engine."
        )
    write_html(
        files["report"], fitted.held_out, fitted.calibrator.tables, [*fitted.report.data["notes"], *notes]
    )
    beside = f"Beside it: {', '.join(file.path.name for file in files.values())}."
    written = {"model": str(output)} | {kind: str(path) for kind, path in files.items()}
    return Report(
        fitted.report.data | {"files": written, "notes": fitted.report.data["notes"] + notes},
        [*fitted.report.blocks, *notes, *export_notes(output, spec, own_images=True), beside],
    )
