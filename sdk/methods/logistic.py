"""Ridge-penalised logistic regression with shared terms and a few terms of each class's own.

The Hessian is a dense block bordered by one small block per class, so Newton's method costs time
linear in the rows and in the classes.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from edgecal.runtime.calibration.tables import sigmoid
from edgecal.runtime.errors import EdgecalError
from edgecal.sdk.methods.samples import Samples

_MOST_STEPS = 60
_MOST_ROWS = 600_000
# Wrong detections under this score are many and say little, so a weighted sample stands for them.
_FULL_WEIGHT_SCORE = 0.03
_ALWAYS_WHOLE = 10_000


@dataclass(frozen=True)
class Weights:
    """Coefficients. As a penalty, `shared` is a matrix and `own` one number per term."""

    shared: np.ndarray
    own: np.ndarray


@dataclass(frozen=True)
class Curvature:
    """The loss near one point: its gradient and the three kinds of block in its Hessian."""

    at: Weights
    gradient: Weights
    shared: np.ndarray
    border: np.ndarray
    own: np.ndarray

    def plus(self, other: "Curvature", factor: float = 1.0) -> "Curvature":
        """The loss is a sum over rows, so the curvatures of two sets of rows at one point add up."""
        gradient = Weights(
            self.gradient.shared + factor * other.gradient.shared,
            self.gradient.own + factor * other.gradient.own,
        )
        return Curvature(
            self.at,
            gradient,
            self.shared + factor * other.shared,
            self.border + factor * other.border,
            self.own + factor * other.own,
        )

    def minimum(self, penalty: Weights) -> Weights:
        """One Newton step, by the Schur complement of the classes' blocks."""
        own_gradient = self.gradient.own + penalty.own * self.at.own
        right = np.concatenate([self.border, own_gradient[..., None]], axis=2)
        solved = np.linalg.inv(self.own + np.diag(penalty.own)) @ right
        taken = self.border.reshape(-1, len(self.shared)).T @ solved.reshape(-1, len(self.shared) + 1)
        gradient = self.gradient.shared + penalty.shared @ self.at.shared - taken[:, -1]
        step = np.linalg.solve(self.shared + penalty.shared - taken[:, :-1], gradient)
        return Weights(self.at.shared - step, self.at.own - solved[..., -1] + solved[..., :-1] @ step)


@dataclass(frozen=True)
class Problem:
    shared: np.ndarray
    """(rows, shared terms)."""
    own: np.ndarray
    """(rows, terms per class)."""
    class_id: np.ndarray
    offset: np.ndarray
    outcome: np.ndarray
    weight: np.ndarray
    classes: int

    def __getitem__(self, rows: np.ndarray) -> "Problem":
        return replace(self, **{name: x[rows] for name, x in vars(self).items() if isinstance(x, np.ndarray)})

    def logits(self, at: Weights) -> np.ndarray:
        shared = self.shared @ at.shared.astype(self.shared.dtype)
        return self.offset + shared + np.einsum("ij,ij->i", self.own, at.own[self.class_id])

    def loss(self, at: Weights) -> float:
        logits = self.logits(at)
        softplus = np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))
        return float(self.weight @ (softplus - self.outcome * logits))

    def curvature(self, at: Weights) -> Curvature:
        rows, terms = self.own.shape
        probability = sigmoid(self.logits(at))
        error = self.weight * (probability - self.outcome)
        root = np.sqrt(self.weight * probability * (1 - probability)).astype(self.shared.dtype)[:, None]
        shared, own = self.shared * root, self.own * root
        slots = (self.class_id[:, None] * terms + np.arange(terms)).ravel()
        by_class = sparse.csc_array(
            (own.ravel(), slots, np.arange(rows + 1) * terms), (self.classes * terms, rows)
        )
        own_gradient = np.bincount(slots, (self.own * error[:, None]).ravel(), self.classes * terms)
        return Curvature(
            at,
            Weights(error.astype(self.shared.dtype) @ self.shared, own_gradient.reshape(-1, terms)),
            (shared.T @ shared).astype(float),
            (by_class @ shared).reshape(self.classes, terms, -1).astype(float),
            (by_class @ own).reshape(self.classes, terms, terms).astype(float),
        )

    def solve(self, penalty: Weights, start: Weights | None = None, tolerance: float = 0.01) -> Curvature:
        """The loss's shape at a point from which one more step gains less than `tolerance`."""

        def cost(at: Weights) -> float:
            return (
                self.loss(at) + (at.shared @ penalty.shared @ at.shared + (penalty.own * at.own**2).sum()) / 2
            )

        at = start or Weights(np.zeros(self.shared.shape[1]), np.zeros((self.classes, self.own.shape[1])))
        best = cost(at)
        for _ in range(_MOST_STEPS):
            local = self.curvature(at)
            trial = local.minimum(penalty)
            while (reached := cost(trial)) > best + tolerance:
                trial = Weights((trial.shared + at.shared) / 2, (trial.own + at.own) / 2)
            if best - reached < tolerance * (1 + 1e-4 * best):
                return local
            at, best = trial, reached
        raise EdgecalError(
            f"The logistic fit did not converge in {_MOST_STEPS} steps. Try --method isotonic."
        )


def thinned(samples: Samples) -> tuple[Samples, np.ndarray]:
    """A sample of the rows, with weights that make its loss an unbiased estimate of the whole's."""
    chance = np.clip(samples.score / _FULL_WEIGHT_SCORE, max(0.05, _ALWAYS_WHOLE / len(samples)), None)
    chance = np.where(samples.outcome > 0, 1.0, np.minimum(chance, 1.0))
    if chance.sum() > _MOST_ROWS:
        # Rare classes keep their rows; the common ones have plenty.
        per_class = np.bincount(samples.class_id, chance)
        caps = np.geomspace(100, _MOST_ROWS, 100)
        totals = np.minimum(per_class, caps[:, None]).sum(axis=1)
        cap = caps[max(int(np.searchsorted(totals, _MOST_ROWS)) - 1, 0)]
        chance *= np.minimum(cap / per_class[samples.class_id], 1)
    kept = np.random.default_rng(0).random(len(samples)) < chance
    return samples[kept], 1 / chance[kept]
