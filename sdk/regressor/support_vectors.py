"""The search for support vector regression's hyperparameters, whose held-out error has no closed form."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.spatial.distance import cdist
from sklearn import config_context
from sklearn.svm import SVR

# With more examples or groups than this, a fifth of them is left out at a time.
_MOST_FOLDS, _FEWER_FOLDS = 30, 5
MOST_SOLVER_STEPS = 20_000
# The short search starts from every so-manyth gamma and C.
_GAMMA_STRIDE, _STRENGTH_STRIDE = 3, 4

# Indices into a grid's gammas, strengths and epsilons.
Place = tuple[int, int, int]


@dataclass(frozen=True)
class Grid:
    gammas: np.ndarray
    strengths: np.ndarray
    """C, rising."""
    epsilons: tuple[float, ...]

    def places(self) -> list[Place]:
        return list(product(range(len(self.gammas)), range(len(self.strengths)), range(len(self.epsilons))))

    def regressor(self, place: Place) -> SVR:
        gamma, strength, epsilon = place
        return SVR(
            gamma=float(self.gammas[gamma]),
            C=float(self.strengths[strength]),
            epsilon=self.epsilons[epsilon],
            max_iter=MOST_SOLVER_STEPS,
        )


def search_svr(
    scaled: np.ndarray, y: np.ndarray, groups: np.ndarray | None, grid: Grid, whole_grid: bool
) -> SVR:
    """The unfitted regressor with the least held-out absolute error.

    A coarse grid and a walk downhill find a good place at a fraction of the cost. With `whole_grid`
    every other place is tried too, and most of those are given up after a few folds.
    """
    search, places = _Search(scaled, y, groups, grid), grid.places()
    with config_context(skip_parameter_validation=True, assume_finite=True):
        for gamma, strength, epsilon in places:
            if gamma % _GAMMA_STRIDE == 1 and strength % _STRENGTH_STRIDE == 2:
                search.visit((gamma, strength, epsilon))
        centre = None
        while centre != search.best:
            centre = search.best
            for place in places:
                if max(abs(ours - theirs) for ours, theirs in zip(place, centre, strict=True)) <= 1:
                    search.visit(place)
        for place in places if whole_grid else ():
            search.visit(place)
    return grid.regressor(search.best)


class _Search:
    def __init__(self, scaled: np.ndarray, y: np.ndarray, groups: np.ndarray | None, grid: Grid) -> None:
        by_example = groups is None or len(set(groups)) < 2
        fold = np.arange(len(y)) if by_example else np.unique(np.asarray(groups), return_inverse=True)[1]
        if fold.max() >= _MOST_FOLDS:
            fold %= _FEWER_FOLDS
        self._held_out = [fold == index for index in np.unique(fold)]
        self._kernels = np.exp(-grid.gammas[:, None, None] * cdist(scaled, scaled, "sqeuclidean"))
        self._y, self._grid, self._visited = y, grid, set[Place]()
        self._least_error = np.inf
        self.best: Place = (0, 0, 0)

    def visit(self, place: Place) -> None:
        if place in self._visited:
            return
        self._visited.add(place)
        error, regressor = 0.0, self._grid.regressor(place).set_params(kernel="precomputed")
        for held_out in self._held_out:
            error += self._fold_error(regressor, self._kernels[place[0]], held_out)
            if error > self._least_error:
                return
        if (error, place) < (self._least_error, self.best):
            self._least_error, self.best = error, place

    def _fold_error(self, regressor: SVR, kernel: np.ndarray, held_out: np.ndarray) -> float:
        known = np.flatnonzero(~held_out)
        regressor.fit(kernel[known][:, known], self._y[known])
        # By hand, since scikit-learn's checks of the input cost more than this product.
        predicted = kernel[held_out][:, known[regressor.support_]] @ regressor.dual_coef_[0]
        return float(np.abs(predicted + regressor.intercept_[0] - self._y[held_out]).sum())
