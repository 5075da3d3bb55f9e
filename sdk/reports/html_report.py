"""The HTML report of `calibrate` and `evaluate`."""

from collections.abc import Sequence

import numpy as np

from edgecal.runtime.calibration.tables import Tables
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.reports import Table
from edgecal.sdk.methods import RAW
from edgecal.sdk.reports import plots
from edgecal.sdk.reports.page import Block, write_page
from edgecal.sdk.scoring.comparison import Comparison
from edgecal.sdk.scoring.metrics import WORKING_SCORE
from edgecal.sdk.scoring.thresholds import LEAST_HITS

_READING = (
    "Working ECE is the mean gap between confidence and share correct, among detections above 0.3: the ones "
    "that a user acts on. Size ECE splits those by box size too; "
    "its noise floor is what perfect scores would get."
)


def write_html(path: PathLike, comparison: Comparison, tables: Tables | None, notes: Sequence[str]) -> None:
    run = comparison.matcher.run
    blocks: list[Block] = [comparison.table(), _READING, *notes]
    if len(comparison.scores) > 2:
        blocks.append(f"Below, 'after' is the method '{list(comparison.scores)[1]}'.")
    blocks += [
        ("Reliability by box size: true confidences lie on the diagonal", plots.reliability(comparison)),
        ("Temperature and thresholds", plots.temperature_and_thresholds(comparison)),
    ]
    if tables is not None:
        common = np.argsort(-comparison.matcher.objects)[:2].tolist()
        classes = {"shared by all classes": -1} | {run.info.class_names[index]: index for index in common}
        confident = comparison.scores[RAW] >= min(WORKING_SCORE, comparison.scores[RAW].max())
        usual = {name: float(np.median(run.survivors.context[name][confident])) for name in tables.context}
        blocks.append(
            (
                "Fitted curves, in the usual context of a confident box",
                plots.fitted_curves(tables, classes, usual),
            )
        )
        if tables.context:
            blocks.append(("Context terms", plots.context_curves(tables, list(tables.context))))
    write_page(path, f"Calibration on {run.info.source}", [*blocks, _class_table(comparison)])


def _class_table(comparison: Comparison) -> Table:
    matcher, stages = comparison.matcher, plots.before_and_after(comparison)
    class_id, header, columns = matcher.run.survivors.class_id, ["Class", "Objects"], []
    for stage, scores in stages.items():
        outcome, counted = matcher.outcomes(scores, comparison.correctness)
        rows = counted & (scores > WORKING_SCORE)
        count, stated, true = (
            np.bincount(class_id[rows], x, matcher.classes) for x in (None, scores[rows], outcome[rows])
        )
        header += [f"Above 0.3, {stage}", "Mean confidence", "Share correct"]
        columns += [
            [str(n) for n in count],
            *([f"{x / n:.2f}" if n else "-" for x, n in zip(s, count, strict=True)] for s in (stated, true)),
        ]
    hits = np.bincount(class_id[counted], outcome[counted] > 0, matcher.classes)
    judged = np.bincount(class_id[matcher.judged], minlength=matcher.classes)
    table = [
        [
            matcher.run.info.class_names[i],
            str(matcher.objects[i]),
            *(c[i] for c in columns),
            "thin" * int(hits[i] < LEAST_HITS),
        ]
        for i in np.argsort(-matcher.objects, kind="stable")
        if matcher.objects[i] or judged[i]
    ]
    return Table(
        f"By class ('thin': under {LEAST_HITS} correct detections to go by)", [*header, "Evidence"], table
    )
