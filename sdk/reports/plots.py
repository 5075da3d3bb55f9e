"""The report's figures, as SVG."""

import io
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from edgecal.runtime.calibration.tables import Tables, logit, sigmoid
from edgecal.sdk.methods import RAW
from edgecal.sdk.methods.temperature import GRID, ece_by_temperature
from edgecal.sdk.scoring.comparison import Comparison
from edgecal.sdk.scoring.metrics import BINS, SIZE_NAMES, score_bins, size_groups
from edgecal.sdk.scoring.thresholds import Sweep

_COLOURS = {"before": "#c2571a", "after": "#1769aa", "raw": "#c2571a"}
_LEAST_IN_BIN = 5
_SIZES_DRAWN = (0.03, 0.1, 0.3, 0.7)


def new_figure(columns: int, rows: int = 1) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(3.7 * columns, 3.2 * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False).ravel()
    for plot in axes:
        _plain_style(plot)
    return figure, axes


def as_svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


def literal(text: str) -> str:
    """Matplotlib would read text between dollar signs as mathematics."""
    return text.replace("$", r"\$")


def reliability(comparison: Comparison) -> list[Figure]:
    """Of all boxes, and then of each size that has any."""
    sizes = size_groups(comparison.matcher.run.survivors.xyxy)
    groups = {"All boxes": sizes >= 0} | {
        f"{name.capitalize()} boxes": sizes == i for i, name in enumerate(SIZE_NAMES)
    }
    stages = _stages(comparison)
    outcomes = {
        stage: comparison.matcher.outcomes(own, comparison.correctness) for stage, own in stages.items()
    }
    # Near-duplicate frames repeat their boxes, which adds no evidence.
    distinct_share = comparison.matcher.scene_count / comparison.matcher.images
    figures = []
    for title, chosen in groups.items():
        if not chosen.any():
            continue
        figure, plot = _one_plot(title, "confidence stated", "share that was right")
        for stage, scores in stages.items():
            outcome, counted = outcomes[stage]
            rows = counted & chosen
            sums = np.array(
                [np.bincount(score_bins(scores[rows]), x, BINS) for x in (None, scores[rows], outcome[rows])]
            )
            count, stated, right = sums[:, sums[0] >= _LEAST_IN_BIN]
            margin = _margin(right * distinct_share, count * distinct_share)
            plot.errorbar(
                stated / count, right / count, margin, marker="o", ms=4, color=_COLOURS[stage], label=stage
            )
        plot.plot([0, 1], [0, 1], ":", color="grey")
        plot.set(xlim=(0, 1), ylim=(0, 1.02))
        plot.legend(loc="lower right")
        figures.append(figure)
    return figures


def precision_and_recall(comparison: Comparison) -> list[Figure]:
    precision_figure, precision = _one_plot("Precision", "threshold", "share of boxes that are right")
    recall_figure, recall = _one_plot("Recall", "threshold", "share of objects found")
    for stage, scores in _stages(comparison).items():
        sweep = Sweep.of(comparison.matcher, scores, comparison.correctness.iou)
        hits, reported = sweep.hits.sum(axis=0), sweep.reported.sum(axis=0)
        some, colour = reported > 0, _COLOURS[stage]
        precision.plot(sweep.thresholds[some], hits[some] / reported[some], color=colour, label=stage)
        recall.plot(sweep.thresholds, hits / max(sweep.objects.sum(), 1), color=colour, label=stage)
    for plot in (precision, recall):
        plot.set(xlim=(0, 1), ylim=(0, 1.02))
        plot.legend()
    return [precision_figure, recall_figure]


def temperature_curve(comparison: Comparison) -> Figure:
    figure, plot = _one_plot("", "temperature", "ECE of all detections, %")
    outcome, counted = comparison.matcher.outcomes(comparison.scores[RAW], comparison.correctness)
    logits = comparison.matcher.run.survivors.logit
    plot.plot(GRID, 100 * ece_by_temperature(logits[counted], outcome[counted]), color="black")
    return figure


def fitted_curve(tables: Tables, title: str, class_id: int, usual_context: Mapping[str, float]) -> Figure:
    """A class that has no surface of its own draws the shared one."""
    figure, plot = _one_plot(literal(title), "raw score", "calibrated confidence")
    raw = np.linspace(0.001, 0.999, 200)
    context = {name: np.full(len(raw), value) for name, value in usual_context.items()}
    for size in _SIZES_DRAWN:
        logits = tables.logits(logit(raw), np.full(len(raw), class_id), np.full(len(raw), size), context)
        plot.plot(raw, sigmoid(logits), label=f"size {size}")
    plot.plot([0, 1], [0, 1], ":", color="grey")
    plot.legend()
    return figure


def context_curve(tables: Tables, name: str) -> Figure:
    figure, plot = _one_plot("", literal(name), "added to the logit")
    figure.set_figheight(2.2)
    plot.plot(tables.context[name].x, tables.context[name].y, marker="o", ms=3, color=_COLOURS["after"])
    return figure


def _one_plot(title: str, across: str, up: str) -> tuple[Figure, Axes]:
    # Fixed margins, since a report has dozens of plots and solving a layout doubles the time of each.
    figure = Figure(figsize=(3.7, 3.2))
    plot = figure.add_axes((0.18, 0.2, 0.78, 0.7), title=title, xlabel=across, ylabel=up)
    _plain_style(plot)
    return figure, plot


def _plain_style(plot: Axes) -> None:
    plot.grid(alpha=0.25)
    plot.spines[["top", "right"]].set_visible(False)


def _stages(comparison: Comparison) -> dict[str, np.ndarray]:
    names = ("before", "after") if len(comparison.scores) > 1 else ("raw",)
    return dict(zip(names, comparison.scores.values(), strict=False))


def _margin(right: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Half a 95% interval of a share. One more right and one more wrong keep it from vanishing."""
    share = (right + 1) / (count + 2)
    return 1.96 * np.sqrt(share * (1 - share) / (count + 2))
