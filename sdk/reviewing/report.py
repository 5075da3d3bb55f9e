"""What answers show of a detector's scores. They show nothing of missed objects, so no recall and no AP."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from edgecal.runtime.calibration.tables import sigmoid
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.reports import Block, Table
from edgecal.sdk.methods import RAW
from edgecal.sdk.reviewing.model.estimates import Estimate, Sample
from edgecal.sdk.reviewing.model.evidence import Answered, Tally
from edgecal.sdk.scoring.metrics import WORKING_SCORE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CALIBRATED = "calibrated"
_BAND_EDGES = (WORKING_SCORE, 0.5, 0.7, 0.9, 1.0)
_LEAST_IN_BAND = 5
# In points. A share that is known no better than this is left out, since it would only mislead.
_WIDEST_MARGIN = 35
_MOST_CLASSES_SHOWN = 12
_STAGES = {RAW: "before", CALIBRATED: "after"}
_PLOT_CAPTION = (
    "Each point is a range of confidence, with its 95% interval. "
    "Above the dotted line, boxes were right more often than they stated."
)
_LIMITS = (
    "Each answer counts for as many boxes as it stands for, given how its question was chosen. "
    "Answers show whether boxes are right, not what was missed: for recall and AP, see 'edgecal prelabel'."
)


@dataclass(frozen=True)
class Band:
    """The boxes with a confidence above `low`, up to `high`. Figures are in percent."""

    low: float
    high: float
    answers: int
    stated: float
    right: Estimate

    @classmethod
    def of(cls, sample: Sample, scores: np.ndarray, low: float, high: float) -> "Band | None":
        rows = (scores > low) & (scores <= high)
        if rows.sum() < _LEAST_IN_BAND:
            return None
        stated, right = sample[rows].mean(scores[rows]).value, sample[rows].share_right()
        return cls(low, high, int(rows.sum()), stated, right) if right.margin <= _WIDEST_MARGIN else None


@dataclass(frozen=True)
class Reliability:
    """Of one scoring. A figure is None where too few answers bear on it."""

    working: Band | None
    """All boxes above 0.3."""
    bands: tuple[Band, ...]
    working_brier: Estimate | None
    """On the boxes that any of the report's scorings puts above 0.3."""


@dataclass(frozen=True)
class AnswersReport:
    """What `fit`, `calibrate` and `evaluate` report for answers."""

    title: str
    images: int
    scenes: int
    """The distinct scenes that the counted answers are on."""
    answers: Tally
    classes: Mapping[str, Tally]
    figures: Mapping[str, Reliability]
    """For "raw", and for "calibrated" if there is a calibrator."""
    brier_change: Estimate | None
    notes: tuple[str, ...]
    method: str | None = None

    @classmethod
    def of(
        cls, answered: Answered, calibrated: np.ndarray | None, title: str, notes: Sequence[str]
    ) -> "AnswersReport":
        """`calibrated` has a score for each answer that counts."""
        run, counted, tally = answered.run, answered.counted, answered.tally()
        scores = {RAW: sigmoid(run.survivors.logit[answered.rows[counted]].astype(float))}
        if calibrated is not None:
            scores[CALIBRATED] = calibrated
        figures, change = _measure(answered.sample[counted], scores)
        left_out = {"as unsure": tally.unsure, "as this model does not draw their boxes": tally.unmatched}
        class_id = answered.answers.class_id
        return cls(
            title=title,
            images=len(run.image_names),
            scenes=len(np.unique(answered.scene[counted])),
            answers=tally,
            classes={run.info.class_names[i]: answered.tally(class_id == i) for i in np.unique(class_id)},
            figures=figures,
            brier_change=change,
            notes=(
                *notes,
                *(f"Answers left out {why}: {count}." for why, count in left_out.items() if count),
                *run.info.messages,
            ),
        )

    @property
    def data(self) -> dict[str, Any]:
        """What `--json` prints."""
        data = asdict(self) | {"correct": "0.5", "notes": list(self.notes)}
        change = data.pop("brier_change")
        return data | {
            "changes": {CALIBRATED: {"working_brier": change}} if CALIBRATED in self.figures else {}
        }


def _measure(
    sample: Sample, scores: Mapping[str, np.ndarray]
) -> tuple[dict[str, Reliability], Estimate | None]:
    """Each scoring's figures, and the change in Brier score from the raw one to the calibrated."""
    rows = np.max(list(scores.values()), axis=0) > WORKING_SCORE
    losses = {name: (own - sample.correct)[rows] ** 2 for name, own in scores.items()}
    enough = rows.sum() >= _LEAST_IN_BAND
    figures = {
        name: Reliability(
            Band.of(sample, own, WORKING_SCORE, 1.0),
            tuple(band for edges in pairwise(_BAND_EDGES) if (band := Band.of(sample, own, *edges))),
            sample[rows].mean(losses[name]) if enough else None,
        )
        for name, own in scores.items()
    }
    compared = enough and CALIBRATED in scores
    return figures, sample[rows].mean(losses[CALIBRATED] - losses[RAW]) if compared else None


def render_answers(report: AnswersReport) -> list[Block]:
    table = _band_table(report)
    return [*_verdict(report), *([table] if table.rows else []), *report.notes, _LIMITS]


def write_answers_html(output: PathLike, report: AnswersReport, extra_notes: Sequence[str] = ()) -> None:
    from edgecal.sdk.reports.page import Callout, Plots, write_page

    notes = dict.fromkeys([*report.notes, *extra_notes, _LIMITS])
    plot = Plots("Stated against right", _PLOT_CAPTION, [_reliability_plot(report)])
    tables = [_band_table(report), _class_table(report)]
    write_page(output, "Calibration from answers", [Callout(_verdict(report)), plot, *tables, *notes])


def _verdict(report: AnswersReport) -> list[str]:
    tally = report.answers
    lines = [
        f"{tally.yes + tally.no} answers count: {tally.yes} yes and {tally.no} no, on {report.scenes} scenes."
    ]
    for name, figures in report.figures.items():
        opening = f"{_STAGES[name].capitalize()}, boxes" if len(report.figures) > 1 else "Boxes"
        if band := figures.working:
            lines.append(
                f"{opening} above {WORKING_SCORE} stated {band.stated:.0f}% on average, "
                f"and {band.right.value:.0f}% ± {band.right.margin:.0f} of them were right."
            )
        else:
            lines.append(f"{opening} above {WORKING_SCORE} have too few answers to be judged.")
    if change := report.brier_change:
        if abs(change.value) <= change.margin:
            meaning = "too few answers to tell that from no change"
        else:
            meaning = "better" if change.value < 0 else "worse"
        lines.append(
            f"Their Brier score changed by {change.value:+.1f} ± {change.margin:.1f} points: {meaning}."
        )
    return lines


def _band_table(report: AnswersReport) -> Table:
    rows = [
        [
            _STAGES[name] if len(report.figures) > 1 else RAW,
            f"{band.low:g} to {band.high:g}",
            str(band.answers),
            f"{band.stated:.0f}",
            f"{band.right.value:.0f} ± {band.right.margin:.0f}",
        ]
        for name, figures in report.figures.items()
        for band in figures.bands
    ]
    return Table(report.title, ["Scores", "Confidence", "Answers", "Stated, %", "Right, % ± 95%"], rows)


def _class_table(report: AnswersReport) -> Table:
    ranked = sorted(report.classes.items(), key=lambda item: -item[1].yes - item[1].no)
    rows = [[name, str(own.yes), str(own.no), str(own.unsure)] for name, own in ranked[:_MOST_CLASSES_SHOWN]]
    title = "Answers by class" if len(rows) == len(ranked) else f"The {len(rows)} classes with most answers"
    return Table(title, ["Class", "Yes", "No", "Unsure"], rows)


def _reliability_plot(report: AnswersReport) -> "Figure":
    from edgecal.sdk.reports.plots import new_figure

    figure, (plot,) = new_figure(1)
    plot.plot([0, 100], [0, 100], ":", color="grey", label="true confidences")
    for (name, figures), colour in zip(report.figures.items(), ("#c2571a", "#1769aa"), strict=False):
        points = np.array([(b.stated, b.right.value, b.right.margin) for b in figures.bands]).reshape(-1, 3)
        plot.errorbar(*points.T, marker="o", ms=4, color=colour, label=_STAGES[name])
    plot.set(xlabel="stated confidence, %", ylabel="boxes that were right, %", xlim=(0, 100), ylim=(0, 102))
    plot.legend()
    return figure
