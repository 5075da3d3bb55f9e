"""The correction that answers support, with its uncertainty.

A box's logit is its start's, plus a smooth surface over that logit and its size, plus changes to
the context curves, plus its class's offset. Each term is scaled so that its coefficient has a
standard normal prior. An answer is the truth, or at some unknown rate its opposite.

A question is chosen by scores and earlier answers alone, so the likelihood needs no weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

import numpy as np

from edgecal.runtime.calibration.tables import SMALLEST_SIZE, sigmoid
from edgecal.runtime.formats.run import Survivors
from edgecal.sdk.reviewing.model.starts import Start

_LOGIT_KNOTS = np.array([-6, -3, -1.5, 0, 1.5, 3])
_LOG_SIZE_KNOTS = np.log([0.02, 0.07, 0.2, 0.6])
# Prior deviations of the surface in logits: its level, its slope, and its bends along each axis and both.
_LEVEL, _SLOPE, _SCORE_BEND, _SIZE_BEND, _JOINT_BEND = 0.22, 0.08, 0.1, 0.18, 0.1
# The rest of the surface's principal components hold under 1% of its variance.
_SURFACE_TERMS = 10
# Prior deviations of the weights on a class's traits.
_TRAIT_SPREADS = np.array([0.04, 0.3, 0.4])

# Rates of wrong answers, each with its prior probability.
WRONG_RATES = ((0.005, 0.35), (0.05, 0.5), (0.15, 0.15))
# Some detectors are far off, and some have a scale for each prompt: factors on the deviations of the
# surface and of the classes' offsets, each pair with its prior probability.
WIDTHS = (((1.0, 1.0), 0.72), ((2.5, 1.0), 0.1), ((2.0, 2.3), 0.1), ((5.0, 2.3), 0.08))
_MOST_STEPS, _TOLERANCE = 50, 1e-3


@dataclass(frozen=True)
class Terms:
    """Some boxes as the model sees them."""

    start: np.ndarray
    """Each box's logit before any answer."""
    shared: np.ndarray
    """float32 (boxes, terms)."""
    class_id: np.ndarray
    own: np.ndarray
    """What multiplies the coefficient of the box's class."""

    @classmethod
    def of(cls, start: Start, found: Survivors, rows: np.ndarray) -> "Terms":
        plain = cls.without_context(start, start.logits(found, rows), found.size[rows], found.class_id[rows])
        moves = [
            sum((curve(found.context[name][rows]) for name, curve in move.items()), np.zeros(len(rows)))
            for move in start.context_moves
        ]
        return replace(plain, shared=np.column_stack([plain.shared, *moves]).astype(np.float32))

    @classmethod
    def without_context(
        cls, start: Start, logits: np.ndarray, size: np.ndarray, class_id: np.ndarray
    ) -> "Terms":
        """The leading terms, which the tables' surfaces can hold."""
        log_size = np.log(np.maximum(size, SMALLEST_SIZE))
        grid = _hats(logits, _LOGIT_KNOTS)[:, :, None] * _hats(log_size, _LOG_SIZE_KNOTS)[:, None]
        surface = grid.reshape(len(logits), len(_surface_components())) @ _surface_components()
        changeable = start.changeable[class_id]
        shared = np.hstack([surface, _TRAIT_SPREADS * start.class_traits[class_id]]) * changeable[:, None]
        return cls(logits, shared.astype(np.float32), class_id, start.class_spread[class_id] * changeable)

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, rows: np.ndarray) -> "Terms":
        return Terms(*(column[rows] for column in vars(self).values()))

    def matrix(self, classes: np.ndarray) -> np.ndarray:
        """The shared terms, then a column for each of `classes`."""
        return np.hstack([self.shared, (self.class_id[:, None] == classes) * self.own[:, None]])


@dataclass(frozen=True)
class Belief:
    shared: np.ndarray
    own: np.ndarray
    """One coefficient per class: zero where there is no answer."""
    answered: np.ndarray
    """The classes that have answers."""
    information: np.ndarray
    """What the answers add to the prior's precision, over the shared terms and then the answered classes."""
    wrong_rate: float
    log_evidence: float
    """The log probability of the answers under this start, by Laplace's approximation."""

    def logits(self, terms: Terms) -> np.ndarray:
        shared = terms.shared @ self.shared[: terms.shared.shape[1]].astype(np.float32)
        return terms.start + shared + terms.own * self.own[terms.class_id]

    def deviation(self, terms: Terms, more: float = 1.0) -> float:
        """Of these boxes' mean confidence, had there been `more` times as many such answers."""
        score = sigmoid(self.logits(terms))
        slope = score * (1 - score) / len(terms)
        by_class = np.bincount(terms.class_id, slope * terms.own, len(self.own))
        gradient = np.r_[slope @ terms.shared, by_class[self.answered]]
        precision = np.eye(len(gradient)) + more * self.information
        unanswered = np.delete(by_class, self.answered)
        return float(np.sqrt(gradient @ np.linalg.solve(precision, gradient) + unanswered @ unanswered))


def learn(
    terms: Terms,
    correct: np.ndarray,
    classes: int,
    boxed: Terms | None = None,
    rates: Sequence[tuple[float, float]] = WRONG_RATES,
) -> Belief:
    """The posterior mean over the `rates` of wrong answers and WIDTHS.

    `boxed` are detections whose drawn labels the start was fitted on. They hold the correction near zero.
    """
    answered = np.unique(terms.class_id)
    matrix = terms.matrix(answered)
    held = np.zeros((matrix.shape[1],) * 2)
    if boxed is not None:
        known, score = boxed.matrix(answered), sigmoid(boxed.start)
        held = (known.T * (score * (1 - score))) @ known
    modes, log_weights = list[_Mode](), []
    for ((surface, offsets), width_chance), (rate, rate_chance) in product(WIDTHS, rates):
        widths = np.ones(len(held))
        widths[:_SURFACE_TERMS], widths[terms.shared.shape[1] :] = surface, offsets
        prior = np.diag(widths**-2) + held
        guess = modes[-1].coefficients if modes else np.zeros(len(held))
        modes.append(_mode(matrix, terms.start, correct, prior, rate, guess))
        log_weights.append(modes[-1].log_evidence + np.log(width_chance * rate_chance))
    log_evidence = float(np.logaddexp.reduce(log_weights))
    weights = np.exp(np.array(log_weights) - log_evidence)

    def mean(values: Sequence[np.ndarray | float]) -> np.ndarray:
        return np.average(np.array(values), axis=0, weights=weights)

    shared, of_answered = np.split(mean([mode.coefficients for mode in modes]), [terms.shared.shape[1]])
    own = np.zeros(classes)
    own[answered] = of_answered
    information = mean([mode.information for mode in modes]) + held
    return Belief(
        shared, own, answered, information, float(mean([m.wrong_rate for m in modes])), log_evidence
    )


@dataclass(frozen=True)
class _Mode:
    coefficients: np.ndarray
    information: np.ndarray
    wrong_rate: float
    log_evidence: float


def _mode(
    matrix: np.ndarray, start: np.ndarray, correct: np.ndarray, prior: np.ndarray, rate: float, at: np.ndarray
) -> _Mode:
    """Fisher scoring. Wrong answers make the loss non-convex, so a step is halved until it gains."""

    def log_posterior(coefficients: np.ndarray) -> float:
        yes = rate + (1 - 2 * rate) * sigmoid(start + matrix @ coefficients)
        return float(np.log(np.where(correct, yes, 1 - yes)).sum() - coefficients @ prior @ coefficients / 2)

    best = log_posterior(at)
    for _ in range(_MOST_STEPS):
        score = sigmoid(start + matrix @ at)
        yes, slope = rate + (1 - 2 * rate) * score, (1 - 2 * rate) * score * (1 - score)
        gain = slope / (yes * (1 - yes))
        information = (matrix.T * (gain * slope)) @ matrix
        gradient = (gain * (correct - yes)) @ matrix - prior @ at
        step = np.linalg.solve(information + prior, gradient)
        while step @ gradient > _TOLERANCE and log_posterior(at + step) < best:
            step /= 2
        if step @ gradient <= _TOLERANCE:
            break
        at = at + step
        best = log_posterior(at)
    narrowing = np.linalg.slogdet(information + prior)[1] - np.linalg.slogdet(prior)[1]
    return _Mode(at, information, rate, best - narrowing / 2)


def _hats(values: np.ndarray, knots: np.ndarray) -> np.ndarray:
    position = np.interp(values, knots, np.arange(len(knots))).astype(np.float32)
    return np.maximum(1 - np.abs(position[:, None] - np.arange(len(knots), dtype=np.float32)), 0)


@cache
def _surface_components() -> np.ndarray:
    """(knots, terms): a Gaussian process on the grid of knots, as its principal components."""
    logit, log_size = (axis.ravel() for axis in np.meshgrid(_LOGIT_KNOTS, _LOG_SIZE_KNOTS, indexing="ij"))

    def smooth(axis: np.ndarray, reach: float) -> np.ndarray:
        return np.exp(-(((axis[:, None] - axis) / reach) ** 2) / 2)

    # Few questions are on the weakest boxes, so the slope is not carried down to them.
    lever = np.maximum(logit, -4) + 1
    along_score, along_size = smooth(logit, 2.0), smooth(log_size, 1.3)
    covariance = _LEVEL**2 + _SLOPE**2 * np.outer(lever, lever) + _SCORE_BEND**2 * along_score
    covariance += _SIZE_BEND**2 * along_size + _JOINT_BEND**2 * along_score * along_size
    variances, directions = np.linalg.eigh(covariance)
    return (directions[:, -_SURFACE_TERMS:] * np.sqrt(variances[-_SURFACE_TERMS:])).astype(np.float32)
