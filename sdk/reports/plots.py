"""The report's figures, as SVG."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from edgecal.runtime.calibration.tables import Tables, logit, sigmoid
from edgecal.sdk.methods import RAW
from edgecal.sdk.methods.temperature import GRID, ece_by_temperature
from edgecal.sdk.scoring.comparison import Comparison
from edgecal.sdk.scoring.metrics import BINS, SIZE_NAMES, score_bins, size_groups
from edgecal.sdk.scoring.thresholds import Sweep

_COLOURS = {"before": "#c2571a", "after": "#1769aa"}
_SIZES_DRAWN = (0.03, 0.1, 0.3, 0.7)


def new_figure(columns: int, rows: int = 1) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(3.7 * columns, 3.2 * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False).ravel()
    for plot in axes:
        plot.grid(alpha=0.25)
        plot.spines[["top", "right"]].set_visible(False)
    return figure, axes


def as_svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


def literal(text: str) -> str:
    """Matplotlib would read text between dollar signs as mathematics."""
    return text.replace("$", r"\$")


def before_and_after(comparison: Comparison) -> Mapping[str, np.ndarray]:
    return dict(zip(_COLOURS, comparison.scores.values(), strict=False))


def reliability(comparison: Comparison) -> Figure:
    figure, axes = new_figure(len(SIZE_NAMES))
    sizes = size_groups(comparison.matcher.run.survivors.xyxy)
    for stage, scores in before_and_after(comparison).items():
        outcome, counted = comparison.matcher.outcomes(scores, comparison.correctness)
        for group, plot in enumerate(axes):
            rows = counted & (sizes == group)
            count, stated, true = (
                np.bincount(score_bins(scores[rows]), x, BINS) for x in (None, scores[rows], outcome[rows])
            )
            stated, true, count = stated[count > 4], true[count > 4], count[count > 4]
            margin = 1.96 * np.sqrt((true + 1) * (count - true + 1) / (count + 2) ** 3)
            plot.errorbar(
                stated / count, true / count, margin, marker="o", ms=4, color=_COLOURS[stage], label=stage
            )
    for plot, name in zip(axes, SIZE_NAMES, strict=True):
        plot.plot([0, 1], [0, 1], ":", color="grey")
        plot.set(
            title=f"{name} boxes", xlabel="confidence", ylabel="share correct", xlim=(0, 1), ylim=(0, 1.02)
        )
    axes[0].legend()
    return figure


def temperature_and_thresholds(comparison: Comparison) -> Figure:
    figure, axes = new_figure(3)
    matcher = comparison.matcher
    outcome, counted = matcher.outcomes(comparison.scores[RAW], comparison.correctness)
    axes[0].plot(
        GRID, 100 * ece_by_temperature(matcher.run.survivors.logit[counted], outcome[counted]), color="black"
    )
    axes[0].set(title="ECE against temperature", xlabel="temperature", ylabel="ECE of all detections, %")
    for stage, scores in before_and_after(comparison).items():
        sweep = Sweep.of(matcher, scores, comparison.correctness.iou)
        hits, reported = sweep.hits.sum(axis=0), sweep.reported.sum(axis=0)
        axes[1].plot(
            sweep.thresholds[reported > 0], hits[reported > 0] / reported[reported > 0], color=_COLOURS[stage]
        )
        axes[2].plot(sweep.thresholds, hits / max(sweep.objects.sum(), 1), color=_COLOURS[stage], label=stage)
    for plot, name in zip(axes[1:], ("precision", "recall"), strict=True):
        plot.set(
            title=f"{name.capitalize()} against threshold", xlabel="threshold", ylabel=name, ylim=(0, 1.02)
        )
    axes[2].legend()
    return figure


def fitted_curves(tables: Tables, classes: Mapping[str, int], usual_context: Mapping[str, float]) -> Figure:
    """`classes` names the surfaces to draw; an index that has none draws the shared one."""
    figure, axes = new_figure(len(classes))
    raw = np.linspace(0.001, 0.999, 200)
    context = {name: np.full(len(raw), value) for name, value in usual_context.items()}
    for plot, (name, index) in zip(axes, classes.items(), strict=True):
        for size in _SIZES_DRAWN:
            logits = tables.logits(logit(raw), np.full(len(raw), index), np.full(len(raw), size), context)
            plot.plot(raw, sigmoid(logits), label=f"size {size}")
        plot.plot([0, 1], [0, 1], ":", color="grey")
        plot.set(title=literal(name), xlabel="raw score", ylabel="confidence")
    axes[0].legend()
    return figure


def context_curves(tables: Tables, names: Sequence[str]) -> Figure:
    figure, axes = new_figure(4, -(-len(names) // 4))
    for plot, name in zip(axes, names, strict=False):
        plot.plot(tables.context[name].x, tables.context[name].y, marker="o", ms=3, color=_COLOURS["after"])
        plot.set(xlabel=name.replace("_", " "), ylabel="added to the logit")
    for plot in axes[len(names) :]:
        plot.set_visible(False)
    return figure
