"""Several scorings of the same detections, side by side, each figure with its 95% interval."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from edgecal.sdk.methods import RAW
from edgecal.sdk.scoring.matching import Correctness, Matcher
from edgecal.sdk.scoring.metrics import FLOORS, NOISE, Figures, bootstrap_weights, measure
from edgecal.sdk.scoring.parallel import side_by_side
from edgecal.sdk.scoring.ranking import ranked_within_folds

CALIBRATED = "calibrated"
_DIGITS = {"working_count": 0, "brier": 3, "log_loss": 3}
_UPPER_TAIL = 0.975


class Estimate(NamedTuple):
    """A figure in percent (a count as it is). NaN where there is nothing to measure."""

    value: float
    margin: float
    """Half the width of its 95% interval."""

    def text(self, metric: str, *, signed: bool = False, interval: bool = True) -> str:
        if np.isnan(self.value):
            return "-"
        digits = _DIGITS.get(metric, 2)
        shown = f"{self.value:+.{digits}f}" if signed else f"{self.value:.{digits}f}"
        has_interval = interval and digits and metric not in FLOORS and np.isfinite(self.margin)
        return f"{shown} ± {self.margin:.{digits}f}" if has_interval else shown


class Comparison:
    """The intervals come from a bootstrap over scenes, with the same draws for every scoring."""

    def __init__(
        self,
        matcher: Matcher,
        correctness: Correctness,
        scores: Mapping[str, np.ndarray],
        title: str,
        fold: np.ndarray | None = None,
    ) -> None:
        """`scores` begins with RAW. `fold` is each image's, where the scores are from cross-validation."""
        self.matcher, self.correctness, self.scores = matcher, correctness, scores
        scenes = f"{matcher.scene_count} distinct scene{'' if matcher.scene_count == 1 else 's'}"
        self.title = f"{title}: {matcher.images} images of {scenes}, {correctness}"
        found = matcher.run.survivors
        weights = bootstrap_weights(matcher.scenes, len(found))

        def measured(own: np.ndarray) -> Figures:
            if fold is None:
                return measure(matcher, own, correctness, weights)
            ranking = ranked_within_folds(own, scores[RAW], found.class_id, fold[found.image])
            return measure(matcher, own, correctness, weights, ranking)

        self._draws = dict(
            zip(scores, side_by_side(measured, list(scores.values()), len(found)), strict=True)
        )

    def figure(self, name: str, metric: str, against: str | None = None) -> Estimate:
        """One scoring's figure or, with `against`, its paired difference from another's."""
        ours, theirs = self._draws[name], self._draws[against] if against else None
        draws = ours[metric] if theirs is None else ours[metric] - theirs[metric]
        if metric + NOISE in ours and draws.any():
            noise = ours[metric + NOISE] if theirs is None else _noise_of_difference(ours, theirs, metric)
            margin = _over_draws(noise, quantile=_UPPER_TAIL)
        else:
            margin = ndtri(_UPPER_TAIL) * _over_draws(draws)
        unit = 1 if metric == "working_count" else 100
        return Estimate(float(unit * draws[0]), float(unit * margin * _widening(self.matcher.scene_count)))

    def text(self, name: str, metric: str, against: str | None = None, interval: bool = True) -> str:
        return self.figure(name, metric, against).text(metric, signed=bool(against), interval=interval)


def _noise_of_difference(first: Figures, second: Figures, metric: str) -> np.ndarray:
    """Either error may be inflated by all of its noise, while the other moves as the draws show."""
    moves = [own[metric] - own[metric][0] for own in (first, second)]
    return np.maximum(first[metric + NOISE] - moves[1], second[metric + NOISE] - moves[0])


def _over_draws(draws: np.ndarray, quantile: float | None = None) -> float:
    """The standard deviation, or a quantile, of the bootstrap's draws that have a value."""
    usable = draws[1:][np.isfinite(draws[1:])]
    if not len(usable):
        return np.nan
    return float(usable.std() if quantile is None else np.quantile(usable, quantile))


def _widening(scenes: int) -> float:
    """A bootstrap of few scenes is too narrow, by Student's t and Bessel's correction. One has no spread."""
    if scenes < 2:
        return np.nan
    return float(stdtrit(scenes - 1, _UPPER_TAIL) / ndtri(_UPPER_TAIL) * np.sqrt(scenes / (scenes - 1)))
