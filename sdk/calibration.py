"""`calibrate`: export, collect, fit and report in one call."""

from pathlib import Path
from typing import Any

from edgecal.exporters.options import GraphOptions
from edgecal.exporters.pipeline import build_graph, temporary_export, write_model
from edgecal.runtime.files import PathLike, check_output
from edgecal.runtime.inspection import budget_note
from edgecal.runtime.reports import Report
from edgecal.sdk.collection import collect
from edgecal.sdk.datasets import read_dataset
from edgecal.sdk.datasets.classes import ClassMap
from edgecal.sdk.exporting import check_model_output, export_notes, frozen_options, take_options
from edgecal.sdk.fitting import FitOptions, fit_run
from edgecal.sdk.html_report import write_html


def calibrate(
    model: PathLike,
    dataset: PathLike,
    output: PathLike,
    *,
    images: PathLike | None = None,
    split: str | None = None,
    class_map: ClassMap = None,
    frozen: bool = False,
    backend: str | None = None,
    threads: int | None = None,
    **options: Any,
) -> Report:
    """Write the calibrated model, and beside it the run, the calibrator and the HTML report.

    `options` are those of `FitOptions`, `GraphOptions` and, with `frozen`, `FrozenOptions`.
    """
    fixed, fit_options = frozen_options(frozen, options), take_options(FitOptions, options)
    graph_options = GraphOptions(**options)
    check_model_output(output, model, dataset)
    suffixes = {"run": ".run.npz", "calibrator": ".calibrator.json", "report": ".report.html"}
    files = {kind: Path(output).with_suffix(suffix) for kind, suffix in suffixes.items()}
    for path in files.values():
        check_output(path, model, dataset)
    data = read_dataset(dataset, images=images, split=split)
    exported = build_graph(model, graph_options, data.image_paths)
    with temporary_export(exported) as plain:
        run = collect(plain, data, files["run"], class_map=class_map, backend=backend, threads=threads)

    fitted = fit_run(run, fit_options)
    spec = write_model(exported, output, calibrator=fitted.calibrator, frozen=fixed, images=data.image_paths)
    fitted.calibrator.save(files["calibrator"])
    notes = [budget_note(run)]
    if spec.target == "tensorrt" and run.info.notes["backend"] == "ort-cpu":
        notes.append(
            "These figures are simulated: the TensorRT export ran on a CPU. 'collect' also takes an engine."
        )
    write_html(
        files["report"], fitted.held_out, fitted.calibrator.tables, [*fitted.report.data["notes"], *notes]
    )
    beside = f"Beside it: {', '.join(path.name for path in files.values())}."
    written = {"model": str(output)} | {kind: str(path) for kind, path in files.items()}
    return Report(
        fitted.report.data | {"files": written, "notes": fitted.report.data["notes"] + notes},
        [*fitted.report.blocks, *notes, *export_notes(output, spec, own_images=True), beside],
    )
