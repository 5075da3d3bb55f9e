"""Several scorings of the same detections, side by side."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from edgecal.runtime.common.reports import Report, Table
from edgecal.sdk.methods import RAW
from edgecal.sdk.scoring.matching import Correctness, Matcher
from edgecal.sdk.scoring.metrics import TITLES, bootstrap_weights, measure
from edgecal.sdk.scoring.parallel import side_by_side

_IN_METHOD_TABLE = ("working_ece", "size_ece", "size_ece_floor", "ece", "brier", "ap50", "map")
_WITH_CHANGE = ("brier", "ap50", "map")
_FINE = ("brier", "log_loss")


class Comparison:
    """Figures in percent. An interval is 1.96 standard deviations of a bootstrap over images."""

    def __init__(
        self, matcher: Matcher, correctness: Correctness, scores: Mapping[str, np.ndarray], title: str
    ) -> None:
        """`scores` begins with RAW."""
        self.matcher, self.correctness, self.scores = matcher, correctness, scores
        self.title = f"{title}: {matcher.images} images, {correctness}"
        weights = bootstrap_weights(matcher.images, len(scores[RAW]))
        draws = side_by_side(
            lambda own: measure(matcher, own, correctness, weights), list(scores.values()), len(scores[RAW])
        )
        self._draws = dict(zip(scores, draws, strict=True))

    def figure(self, name: str, metric: str, against: str | None = None) -> tuple[float, float]:
        """The value and the half-width of its 95% interval; with `against`, of the paired difference."""
        draws = self._draws[name][metric] - (self._draws[against][metric] if against else 0)
        draws = draws * (1 if metric == "working_count" else 100)
        usable = draws[1:][np.isfinite(draws[1:])]
        return float(draws[0]), 1.96 * float(usable.std()) if len(usable) else float("nan")

    def text(self, name: str, metric: str, against: str | None = None, interval: bool = True) -> str:
        value, margin = self.figure(name, metric, against)
        digits = 0 if metric == "working_count" else 3 if metric in _FINE else 2
        if np.isnan(value):
            return "-"
        shown = f"{value:{'+' * bool(against)}.{digits}f}"
        return (
            f"{shown} ± {margin:.{digits}f}" if interval and digits and metric != "size_ece_floor" else shown
        )

    def table(self) -> Table:
        names = list(self.scores)
        if len(names) > 2:
            header = [
                "Method",
                *(TITLES[m] for m in _IN_METHOD_TABLE),
                *(f"Change in {TITLES[m]}" for m in _WITH_CHANGE),
            ]
            rows = [
                [name]
                + [self.text(name, metric, interval=False) for metric in _IN_METHOD_TABLE]
                + [self.text(name, metric, RAW) if name != RAW else "" for metric in _WITH_CHANGE]
                for name in names
            ]
            return Table(self.title, header, rows)
        rows = [
            [
                title,
                *(self.text(name, metric) for name in names),
                *(self.text(name, metric, RAW) for name in names[1:]),
            ]
            for metric, title in TITLES.items()
        ]
        return Table(
            self.title, ["% ± 95% interval", *(["Before", "After", "Change"] if names[1:] else ["Raw"])], rows
        )

    def report(self, notes: Sequence[str] = (), **extra: Any) -> Report:
        def plain(name: str, against: str | None) -> dict[str, Any]:
            pairs = {metric: self.figure(name, metric, against) for metric in TITLES}
            return {
                m: None if np.isnan(v) else {"value": v, "margin": float(np.nan_to_num(e))}
                for m, (v, e) in pairs.items()
            }

        data = {
            "images": self.matcher.images,
            "correct": self.correctness.name,
            "figures": {name: plain(name, None) for name in self.scores},
            "changes": {name: plain(name, RAW) for name in self.scores if name != RAW},
            "notes": list(notes),
        }
        return Report(data | extra, [self.table(), *notes])
