"""Fitting test-time augmentation, as in section 4.5 of the box-size paper."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
from typing_extensions import Unpack

from edgecal.exporters.options import GraphKeywords, GraphOptions
from edgecal.exporters.pipeline import ModelFiles, build_graph, temporary_export, write_model
from edgecal.exporters.tail.context import survivor_features_model
from edgecal.runtime.adaptation.regressor import tables_digest
from edgecal.runtime.calibration.tables import logit
from edgecal.runtime.common import kinds
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.keywords import check_keywords, pick_options
from edgecal.runtime.common.outputs import Outputs
from edgecal.runtime.common.reports import Report, Table
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import Budget
from edgecal.runtime.formats.run import Run
from edgecal.runtime.inference.ensemble import EnsembleInfo, merged_rows
from edgecal.sdk.commands.collection import collect
from edgecal.sdk.commands.fitting import FitKeywords, FitOptions, fit_run
from edgecal.sdk.datasets import load_dataset
from edgecal.sdk.datasets.options import LabelKeywords, LabelOptions
from edgecal.sdk.runs.results import with_features
from edgecal.sdk.scoring.validation import calibrated_scores

DEFAULT_SCALES = (0.75, 1.0, 1.25)


class TtaKeywords(LabelKeywords, FitKeywords, GraphKeywords):
    pass


def fit_tta(
    model: PathLike,
    dataset: PathLike,
    output: PathLike,
    *,
    scales: Sequence[float] = DEFAULT_SCALES,
    overwrite: bool = False,
    **options: Unpack[TtaKeywords],
) -> Report:
    """Write the ensemble file `output`, and beside it a calibrated model and a run for each scale."""
    check_keywords("fit_tta", options, TtaKeywords)
    fit_options, output = pick_options(FitOptions, options), Path(output)
    if output.suffix != ".json" or fit_options.goals:
        raise EdgecalError(f"An ensemble's name must end in .json, and it takes no guarantee; got {output}.")
    outputs = Outputs([model, dataset], overwrite)
    ensemble_file, label_options = outputs.claim(output, kinds.ENSEMBLE), pick_options(LabelOptions, options)
    data, graph_options = load_dataset(dataset, label_options), pick_options(GraphOptions, options)
    own_size = build_graph(model, replace(graph_options, precision=None)).spec.identity.input_size
    sizes = sorted(
        {(round(own_size[0] * scale / 32) * 32, round(own_size[1] * scale / 32) * 32) for scale in scales}
    )
    if len(sizes) < 2:
        raise EdgecalError(
            f"Expected at least two scales that give different input sizes; got {list(scales)}."
        )
    members, runs, scores, rows = {}, [], [], []
    for size, own_options in [(size, replace(graph_options, input_size=size)) for size in sizes]:
        path = output.with_suffix(f".{size[0]}x{size[1]}.onnx")
        exported = build_graph(model, own_options, data.image_paths)
        with temporary_export(exported) as plain:
            runs.append(collect(plain, data, path.with_suffix(".run.npz"), **vars(label_options)))
        fitted = fit_run(runs[-1], fit_options)
        members[path] = (exported, fitted.calibrator)
        # The merge must be calibrated on scores as honest as those of new images.
        held_out = fitted.held_out.scores["calibrated"]
        whole = len(held_out) == len(runs[-1].survivors)
        scores.append(held_out if whole else calibrated_scores(fitted.calibrator.tables, runs[-1].survivors))
        rows.append(
            [
                path.name,
                *(fitted.held_out.text(stage, m) for stage in ("raw", "calibrated") for m in ("ap50", "map")),
            ]
        )

    last = fit_run(merge_scales(runs, scores, graph_options.budget()), fit_options)
    for path, (exported, calibrator) in members.items():
        write_model(exported, ModelFiles.claim(outputs, path), calibrator=calibrator)
    models = {path.name: tables_digest(calibrator.tables) for path, (_, calibrator) in members.items()}
    info = EnsembleInfo(
        models=models, calibrator=last.calibrator, context=survivor_features_model().SerializeToString()
    )
    ensemble_file.write(msgspec.json.encode(info))
    alone = Table("Each scale alone, held out", ["Model", "Raw AP50", "Raw mAP", "AP50", "mAP"], rows)
    merged = "The merged scales, before and after their last calibrator:"
    blocks = [alone, merged, *last.report.blocks, f"Wrote {output}; 'edgecal detect' takes it as the model."]
    return Report(last.report.data | {"output": str(output), "models": list(models)}, blocks)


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
    return Run(
        msgspec.structs.replace(first.info, identity=None),
        first.image_names,
        first.image_sizes,
        found,
        first.labels,
    )
