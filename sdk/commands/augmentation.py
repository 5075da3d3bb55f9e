"""Fitting test-time augmentation, as in section 4.5 of the box-size paper."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from typing_extensions import Unpack

from edgecal.exporters.options import GraphKeywords, GraphOptions
from edgecal.exporters.pipeline import ModelFiles, build_graph, temporary_export, write_model
from edgecal.exporters.tail.context import survivor_features_model
from edgecal.runtime.adaptation.regressor import tables_digest
from edgecal.runtime.calibration.calibrator import Calibrator
from edgecal.runtime.calibration.tables import logit
from edgecal.runtime.common import defaults, kinds
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.keywords import check_keywords, pick_options
from edgecal.runtime.common.outputs import Output, Outputs
from edgecal.runtime.common.reports import Block, Table
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import Budget
from edgecal.runtime.formats.run import Run
from edgecal.runtime.inference.ensemble import EnsembleInfo, merged_rows
from edgecal.sdk.commands.collection import collect
from edgecal.sdk.commands.fitting import FitKeywords, FitOptions, fit_boxes
from edgecal.sdk.datasets import load_dataset
from edgecal.sdk.datasets.options import LabelKeywords, LabelOptions
from edgecal.sdk.labelcheck import check_labels
from edgecal.sdk.labelcheck.options import CheckKeywords, CheckOptions
from edgecal.sdk.methods import RAW
from edgecal.sdk.reports.evaluation import Evaluation
from edgecal.sdk.reports.rendering import render_findings
from edgecal.sdk.runs.results import with_features
from edgecal.sdk.scoring.comparison import CALIBRATED
from edgecal.sdk.scoring.validation import calibrated_scores

# The coarsest stride of a detector's head, of which an input's sides must be multiples.
_STRIDE = 32


class TtaKeywords(LabelKeywords, CheckKeywords, FitKeywords, GraphKeywords):
    pass


@dataclass(frozen=True)
class TtaFit:
    """An ensemble's figures on held-out images."""

    output: str
    scales: dict[str, Evaluation]
    """Of each scale alone, by its model's file name."""
    report: Evaluation
    """Of the merged scales, before and after their last calibrator."""

    @property
    def data(self) -> dict[str, Any]:
        """What `--json` prints."""
        return self.report.data | {"output": self.output, "models": list(self.scales)}


def fit_tta(
    model: PathLike,
    dataset: PathLike,
    output: PathLike,
    *,
    scales: Sequence[float] = defaults.TTA_SCALES,
    overwrite: bool = False,
    **options: Unpack[TtaKeywords],
) -> TtaFit:
    """Calibrate one model for each scale, and then their merged detections.

    Args:
        model: The source model, whose input size the scales multiply.
        dataset: Labelled images.
        output: The ensemble, a .json file. Each scale's model and run are written beside it.
        scales: Two or more.
        overwrite: Whether to replace files that are not earlier outputs of the same kind.
        **options: The fields of `FitOptions`, `LabelOptions`, `CheckOptions` and `GraphOptions`.

    Returns:
        The figures of each scale and of the merge.

    Raises:
        EdgecalError: The model cannot be resized, the labels are too few or do not match, or a file
            cannot be written. Earlier files then stay as they were.
    """
    check_keywords("fit_tta", options, TtaKeywords)
    fit_options, output = pick_options(FitOptions, options), Path(output)
    if output.suffix != ".json":
        raise EdgecalError(f"An ensemble's name must end in .json; got {output}.")
    if fit_options.goals or fit_options.prior is not None:
        raise EdgecalError("An ensemble takes neither a wanted precision or recall, nor a prior.")
    outputs = Outputs([model, dataset], overwrite)
    ensemble_file, label_options = outputs.claim(output, kinds.ENSEMBLE), pick_options(LabelOptions, options)
    data, graph_options = load_dataset(dataset, label_options), pick_options(GraphOptions, options)
    outputs.protect([*data.files, label_options.class_map])
    if data.labels.answers is not None:
        raise EdgecalError(f"An ensemble needs labelled boxes, and {dataset} holds yes-or-no answers.")
    in_fp32 = replace(graph_options, precision=None, int8_tolerance=None)
    spec = build_graph(model, in_fp32, outputs=outputs).spec
    sizes = _input_sizes(spec.identity.input_size, scales)
    paths = [output.with_suffix(f".{height}x{width}.onnx") for height, width in sizes]
    model_files = [ModelFiles.claim(outputs, path).with_reference(outputs, spec) for path in paths]
    run_files = [outputs.claim(path.with_suffix(".run.npz"), kinds.RUN) for path in paths]

    runs, scores, reports, digests = [], [], {}, {}
    with ExitStack() as unfinished:
        # An ensemble works only with its own models, so no file takes its place until all are whole.
        def staged(file: Output) -> Output:
            return Output(unfinished.enter_context(file.scratch()))

        ensemble_file = staged(ensemble_file)
        for size, path, files, run_file in zip(sizes, paths, model_files, run_files, strict=True):
            exported = build_graph(model, replace(graph_options, input_size=size), data.image_paths)
            with temporary_export(exported) as plain:
                run = collect(plain, data, **vars(label_options))
            run.save(staged(run_file))
            run = check_labels(
                run, pick_options(CheckOptions, options), dataset=data, outputs=outputs, beside=output
            )
            calibrator, reports[path.name] = fit_boxes(run, fit_options)
            staged_files = {name: staged(file) for name, file in vars(files).items() if file is not None}
            write_model(exported, ModelFiles(**staged_files), calibrator=calibrator, images=data.image_paths)
            runs.append(run)
            scores.append(_honest_scores(run, calibrator, reports[path.name]))
            digests[path.name] = tables_digest(calibrator.tables)
        last, report = fit_boxes(merge_scales(runs, scores, graph_options.budget()), fit_options)
        context = survivor_features_model().SerializeToString()
        ensemble_file.write(
            msgspec.json.encode(EnsembleInfo(models=digests, calibrator=last, context=context))
        )
    return TtaFit(str(output), reports, report)


def render_tta(result: TtaFit, details: bool = False) -> list[Block]:
    rows = [
        [name, *(own.figures[stage][m].text(m) for stage in (RAW, CALIBRATED) for m in ("ap50", "map"))]
        for name, own in result.scales.items()
    ]
    return [
        "The merged scales, before and after their last calibrator:",
        *render_findings(result.report, details),
        Table("Each scale alone, held out", ["Model", "Raw AP50", "Raw mAP", "AP50", "mAP"], rows),
        f"Wrote {result.output}; 'edgecal detect' takes it as the model.",
    ]


def _input_sizes(own: tuple[int, int], scales: Sequence[float]) -> list[tuple[int, int]]:
    if not all(0.1 <= scale <= 4 for scale in scales):
        raise EdgecalError(f"Expected scales from 0.1 to 4; got {list(scales)}.")

    def side(length: float) -> int:
        return max(round(length / _STRIDE), 1) * _STRIDE

    sizes = sorted({(side(own[0] * scale), side(own[1] * scale)) for scale in scales})
    if len(sizes) < 2:
        raise EdgecalError(
            f"Expected at least two scales that give different input sizes; got {list(scales)}."
        )
    return sizes


def _honest_scores(run: Run, calibrator: Calibrator, report: Evaluation) -> np.ndarray:
    """The merge must be calibrated on scores like those of new images. A very large run's own are."""
    held_out = report.comparison.scores[CALIBRATED]
    if len(held_out) == len(run.survivors):
        return held_out
    return calibrated_scores(calibrator.tables, run.survivors)


def merge_scales(runs: Sequence[Run], scores: Sequence[np.ndarray], budget: Budget) -> Run:
    """Runs on the same images as one, whose raw scores are `scores`."""
    image, class_id, xyxy = (
        np.concatenate([getattr(run.survivors, name) for run in runs])
        for name in ("image", "class_id", "xyxy")
    )
    score, first = np.concatenate(scores), runs[0]
    order = np.argsort(image, kind="stable")
    frames = np.split(order, np.flatnonzero(np.diff(image[order])) + 1)
    kept = np.concatenate(
        [rows[merged_rows(xyxy[rows], class_id[rows], score[rows], budget)] for rows in frames]
    )
    found = with_features(image[kept], class_id[kept], xyxy[kept], logit(score[kept]), first.image_sizes)
    info = msgspec.structs.replace(first.info, identity=None)
    return Run(info, first.image_names, first.image_sizes, found, first.labels, thumbnails=first.thumbnails)
