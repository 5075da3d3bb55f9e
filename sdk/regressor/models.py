"""The temperature paper's three regressors, with its grids and its leave-one-out search."""

import warnings
from collections.abc import Sequence

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
from sklearn.kernel_ridge import KernelRidge
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from edgecal.sdk.methods.temperature import GRID_STEP
from edgecal.sdk.regressor.support_vectors import Grid, search_svr

GAMMAS, STRENGTHS, EPSILONS = np.exp(np.arange(-10, 1)), np.exp(np.arange(-10, 11)), (0.01, 0.1)
_MOST_SELECTED = 6
# One more feature must take at least this share off the error.
_LEAST_SELECTION_GAIN = 0.02

# By "mae", "rmse" and "r2": the median and the ends of the 95% interval.
Intervals = dict[str, list[float]]


def fit_model(
    model: str, x: np.ndarray, y: np.ndarray, groups: np.ndarray | None = None, whole_grid: bool = True
) -> Pipeline:
    """A scaler and a regressor. The search leaves out one example at a time, or with `groups` one group."""
    scaler = StandardScaler().fit(x)
    scaled = scaler.transform(x)
    with warnings.catch_warnings():
        # A fit that is cut short is judged by its held-out error like any other.
        warnings.simplefilter("ignore", ConvergenceWarning)
        if model == "krr":
            gamma, alpha, _ = search_ridge(scaled, y, groups)
            regressor = KernelRidge(kernel="rbf", gamma=gamma, alpha=alpha)
        elif model == "svr":
            regressor = search_svr(scaled, y, groups, Grid(GAMMAS, STRENGTHS, EPSILONS), whole_grid)
        else:
            regressor = GaussianProcessRegressor(ConstantKernel() * RBF() + WhiteKernel(0.01))
        return make_pipeline(scaler, regressor.fit(scaled, y))


def search_ridge(scaled: np.ndarray, y: np.ndarray, groups: np.ndarray | None) -> tuple[float, float, float]:
    """The best gamma and alpha, and their held-out mean absolute error."""
    errors = ridge_errors(scaled, y, groups)
    row, column = np.unravel_index(errors.argmin(), errors.shape)
    return float(GAMMAS[row]), float(STRENGTHS[column]), float(errors.min())


def ridge_errors(scaled: np.ndarray, y: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Held-out errors over GAMMAS by STRENGTHS, from one eigendecomposition per gamma and no refit."""
    values, vectors = np.linalg.eigh(np.exp(-GAMMAS[:, None, None] * cdist(scaled, scaled, "sqeuclidean")))
    inverse = 1 / (np.maximum(values, 0)[:, None] + STRENGTHS[:, None])
    dual = (inverse * (y @ vectors)[:, None]) @ vectors.swapaxes(1, 2)
    if groups is None or len(set(groups)) < 2:
        return np.abs(dual / (inverse @ (vectors**2).swapaxes(1, 2))).mean(axis=2)
    total = np.zeros(dual.shape[:2])
    for rows in (groups == group for group in np.unique(groups)):
        own = vectors[:, None, rows]
        block = (own * inverse[:, :, None]) @ own.swapaxes(2, 3)
        total += np.abs(np.linalg.solve(block, dual[:, :, rows, None])).sum(axis=(2, 3))
    return total / len(y)


def forward_selection(x: np.ndarray, outputs: Sequence[np.ndarray], groups: np.ndarray | None) -> list[int]:
    """Columns, added one at a time while kernel ridge's held-out error falls."""
    scaled, chosen, best = StandardScaler().fit_transform(x), list[int](), np.inf

    def error_with(column: int) -> float:
        return sum(search_ridge(scaled[:, [*chosen, column]], y, groups)[2] for y in outputs)

    while len(chosen) < min(_MOST_SELECTED, x.shape[1]):
        error, column = min((error_with(other), other) for other in range(x.shape[1]) if other not in chosen)
        if error > (1 - _LEAST_SELECTION_GAIN) * best:
            break
        chosen, best = [*chosen, column], error
    return chosen


def paper_bootstrap(model: str, x: np.ndarray, y: np.ndarray, draws: int) -> Intervals:
    """Each resample is judged on the sets that it leaves out, with predictions rounded to the grid."""
    random, figures = np.random.default_rng(0), dict[str, list[float]](mae=[], rmse=[], r2=[])
    for _ in range(draws):
        drawn = random.integers(len(y), size=len(y))
        left_out = np.setdiff1d(np.arange(len(y)), drawn)
        if not len(left_out):
            continue
        predicted = fit_model(model, x[drawn], y[drawn]).predict(x[left_out])
        errors = np.round(predicted / GRID_STEP) * GRID_STEP - y[left_out]
        figures["mae"].append(np.abs(errors).mean())
        figures["rmse"].append(np.sqrt((errors**2).mean()))
        if np.ptp(y[left_out]) > 0:
            figures["r2"].append(1 - (errors**2).mean() / y[left_out].var())
    return {name: np.quantile(x, [0.5, 0.025, 0.975]).tolist() for name, x in figures.items() if x}
