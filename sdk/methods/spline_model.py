"""The default method's model: its terms, their penalties, and their form as tables.

The calibrated logit is the given one, plus a surface over that logit and log size, plus one curve
per context feature, plus the class's own offset, score slope and size slope.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import block_diag

from edgecal.runtime.calibration.tables import LOGIT_LIMIT, SMALLEST_SIZE, Curve, Surface, sigmoid
from edgecal.sdk.methods.logistic import Problem, Weights
from edgecal.sdk.methods.samples import Samples

_CONTEXT_KNOTS = 7
_LEAST_SLOPE = 0.05
_SWITCHED_OFF = 1e7
# A prior of about 0.3 logits on the surface's level, so that a few images cannot spoil good scores.
_PULL_TO_GIVEN = 10.0
# What a context curve pays for a step and for a value, beside 1 for a bend.
_CONTEXT_STEP_COST, _CONTEXT_VALUE_COST = 0.15, 0.1
# The same for the surface's steps from one size to the next.
_SIZE_STEP_COST = 0.1
# In logits. A curve that spans less is left out.
_FLAT_CURVE = 0.01
# Where scores say almost nothing, dividing by their slope would blow the context curves up.
_LEAST_MEAN_SLOPE = 0.3
# The loss counts a detection in full from this raw score up, and less and less below it.
_FULL_LOSS_SCORE, _LEAST_SCORE_SHARE, _LOSS_POWER = 0.1, 0.1, 0.7
# The end knots lie at these quantiles, so that no outlier gets a knot to itself.
_END_QUANTILES = (0.005, 0.995)
_ROWS_FOR_QUANTILES = 20_000


@dataclass(frozen=True)
class Smoothing:
    """Penalty strengths, and the context features in use."""

    features: tuple[str, ...]
    surface: float = 10.0
    context: float = 20.0
    class_offset: float = 30.0
    class_slope: float = 1000.0
    class_size: float = 1000.0

    def scaled(self, strength: str, factor: float) -> "Smoothing":
        rounded = float(f"{getattr(self, strength) * factor:.3g}")
        return replace(self, **{strength: rounded})  # type: ignore[arg-type]


class SplineModel:
    def __init__(self, samples: Samples, weight: np.ndarray, score_knots: int, size_knots: int) -> None:
        scaled, log_size = samples.logit, np.log(np.maximum(samples.size, SMALLEST_SIZE))
        self.seen, score = np.unique(samples.class_id), samples.score
        # Knots and loss both follow the detections that users act on, not the mass of near-zero scores.
        interest = weight * (score + 0.01)
        weight = weight * np.clip(score / _FULL_LOSS_SCORE, _LEAST_SCORE_SHARE, 1) ** _LOSS_POWER
        self.score_knots = _knots(scaled, interest, score_knots, evenness=0.5)
        self.size_knots = _knots(log_size, interest, size_knots, evenness=0.5)
        self.context_knots = {
            name: _knots(x, interest, _CONTEXT_KNOTS, evenness=0.3) for name, x in samples.context.items()
        }
        self.centre = np.average(np.column_stack([scaled, log_size]), axis=0, weights=interest)

        surface = (
            _hats(scaled, self.score_knots, extend=True)[:, None]
            * _hats(log_size, self.size_knots)[:, :, None]
        )
        curves = [_hats(samples.context[name], knots) for name, knots in self.context_knots.items()]
        confident = (score**2 + 1e-12).astype(np.float32)
        self._usual_context = [confident @ basis / confident.sum() for basis in curves]
        shared = np.hstack([surface.reshape(len(scaled), -1), *curves])
        own = self._own_terms(scaled, np.clip(log_size, *self.size_knots[[0, -1]])).astype(np.float32)
        self.problem = Problem(
            shared, own, samples.class_id, scaled, samples.outcome, weight, samples.classes
        )

    def solved(self, smoothing: Smoothing, start: Weights | None = None) -> Weights:
        penalty = self.penalty(smoothing)
        return self.problem.solve(penalty, start, tolerance=1).minimum(penalty)

    def penalty(self, smoothing: Smoothing) -> Weights:
        """Bends cost most, so little data gives Platt's straight line with a mild trend in size."""
        scores, sizes = len(self.score_knots), len(self.size_knots)
        surface = (
            np.kron(np.eye(sizes), _bends(self.score_knots)) / sizes
            + np.kron(_bends(self.size_knots) + _SIZE_STEP_COST * _steps(sizes), np.eye(scores)) / scores
            + np.kron(_steps(sizes), _steps(scores))
        )
        blocks = [smoothing.surface * surface + _PULL_TO_GIVEN / len(surface) * np.eye(len(surface))]
        for name, knots in self.context_knots.items():
            values = np.eye(len(knots))
            curve = _bends(knots) + _CONTEXT_STEP_COST * _steps(len(knots)) + _CONTEXT_VALUE_COST * values
            blocks.append(smoothing.context * curve if name in smoothing.features else _SWITCHED_OFF * values)
        own = [smoothing.class_offset, smoothing.class_slope, smoothing.class_size]
        return Weights(block_diag(*blocks), np.array(own))

    def context_curves(self, weights: Weights, features: tuple[str, ...]) -> dict[str, Curve]:
        """In units of the given logit, to which they are added. Each is zero for the usual confident box."""
        slope, curves = self._mean_slope(weights), {}
        first = len(self.size_knots) * len(self.score_knots)
        for (name, knots), usual in zip(self.context_knots.items(), self._usual_context, strict=True):
            values = weights.shared[first : first + len(knots)]
            first += len(knots)
            if name in features and np.ptp(values) > _FLAT_CURVE:
                offsets = ((values - usual @ values) / slope).round(4)
                curves[name] = Curve(tuple(knots.tolist()), tuple(offsets.tolist()))
        return curves

    def _mean_slope(self, weights: Weights) -> float:
        """How far the surface rises per given logit, at equal size, where outcomes are in doubt."""
        problem, terms = self.problem, len(self.size_knots) * len(self.score_knots)
        surface = problem.offset + problem.shared[:, :terms] @ weights.shared[:terms].astype(np.float32)
        probability = sigmoid(problem.logits(weights))
        doubt = np.sqrt(problem.weight * probability * (1 - probability))
        _, slope, _ = np.linalg.lstsq(problem.own * doubt[:, None], surface * doubt, rcond=None)[0]
        return max(float(slope), _LEAST_MEAN_SLOPE)

    def surfaces(self, weights: Weights) -> tuple[Surface, dict[int, Surface]]:
        """The shared one and each class's, of a model without context."""
        shared = self.score_knots + weights.shared.reshape(len(self.size_knots), -1)
        own_terms = self._own_terms(*np.meshgrid(self.score_knots, self.size_knots))
        classes = {
            index: self._surface(shared + own_terms @ weights.own[index]) for index in self.seen.tolist()
        }
        return self._surface(shared), classes

    def _own_terms(self, scaled: np.ndarray, log_size: np.ndarray) -> np.ndarray:
        return np.stack([np.ones_like(scaled), scaled - self.centre[0], log_size - self.centre[1]], axis=-1)

    def _surface(self, values: np.ndarray) -> Surface:
        """From (sizes, score knots): made to rise with the score, and carried on straight at both ends."""
        knots = self.score_knots
        excess = values - _LEAST_SLOPE * knots
        # The mean of the nearest rising curves above and below leaves a rising curve as it is.
        above, below = np.maximum.accumulate(excess, axis=1), np.minimum.accumulate(excess[:, ::-1], axis=1)
        values = (above + below[:, ::-1]) / 2 + _LEAST_SLOPE * knots
        slopes = np.diff(values) / np.diff(knots)
        x = np.r_[min(-LOGIT_LIMIT, knots[0] - 1), knots, max(LOGIT_LIMIT, knots[-1] + 1)]
        ends = values[:, [0, -1]] + slopes[:, [0, -1]] * (x[[0, -1]] - knots[[0, -1]])
        rows = np.column_stack([ends[:, 0], values, ends[:, 1]]).round(4).tolist()
        places = tuple(x.tolist())
        return Surface(
            tuple(np.exp(self.size_knots).round(7).tolist()), tuple(Curve(places, tuple(y)) for y in rows)
        )


def _knots(values: np.ndarray, weight: np.ndarray, count: int, evenness: float) -> np.ndarray:
    """Weighted quantiles, drawn part of the way towards even spacing. Always at least two."""
    every = max(len(values) // _ROWS_FOR_QUANTILES, 1)
    order = np.argsort(values[::every])
    share = np.cumsum(weight[::every][order])
    quantiles = np.interp(np.linspace(*_END_QUANTILES, count), share / share[-1], values[::every][order])
    if quantiles[-1] - quantiles[0] < 0.01:
        return np.array([quantiles[0], quantiles[0] + 1]).round(4)
    return ((1 - evenness) * quantiles + evenness * np.linspace(quantiles[0], quantiles[-1], count)).round(4)


def _hats(values: np.ndarray, knots: np.ndarray, extend: bool = False) -> np.ndarray:
    """Linear B-splines: flat beyond the end knots, or carried on straight."""
    left = np.clip(np.searchsorted(knots, values) - 1, 0, len(knots) - 2)
    along = (values - knots[left]) / np.diff(knots)[left]
    along = along if extend else np.clip(along, 0, 1)
    basis, rows = np.zeros((len(values), len(knots)), np.float32), np.arange(len(values))
    basis[rows, left], basis[rows, left + 1] = 1 - along, along
    return basis


def _steps(count: int) -> np.ndarray:
    differences = np.diff(np.eye(count), axis=0)
    return differences.T @ differences


def _bends(knots: np.ndarray) -> np.ndarray:
    gaps = np.diff(knots)
    changes = np.diff(np.diff(np.eye(len(knots)), axis=0) / (gaps / gaps.mean())[:, None], axis=0)
    return changes.T @ changes
