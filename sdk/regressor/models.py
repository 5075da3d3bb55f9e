"""The temperature paper's three regressors, with its grids and its leave-one-out search."""

import warnings
from collections.abc import Sequence

import numpy as np
from scipy.spatial.distance import cdist
from sklearn import config_context
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
from sklearn.kernel_ridge import KernelRidge
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR

MODELS = ("krr", "svr", "gpr")
GAMMAS, STRENGTHS, EPSILONS = np.exp(np.arange(-10, 1)), np.exp(np.arange(-10, 11)), (0.01, 0.1)
_MOST_SELECTED = 6
# SVR has no closed form for a held-out error, so with many examples it leaves out a fifth at a time.
_MOST_SVR_FOLDS = 30
_MOST_SVR_STEPS = 20_000


def fit_model(model: str, x: np.ndarray, y: np.ndarray, groups: np.ndarray | None = None) -> Pipeline:
    """A scaler and a regressor. The search leaves out one example at a time, or with `groups` one group."""
    scaler = StandardScaler().fit(x)
    scaled = scaler.transform(x)
    if model == "krr":
        gamma, alpha, _ = search_ridge(scaled, y, groups)
        regressor = KernelRidge(kernel="rbf", gamma=gamma, alpha=alpha)
    elif model == "svr":
        regressor = _search_svr(scaled, y, groups)
    else:
        regressor = GaussianProcessRegressor(ConstantKernel() * RBF() + WhiteKernel(0.01))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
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


def forward_selection(x: np.ndarray, targets: Sequence[np.ndarray], groups: np.ndarray | None) -> list[int]:
    """Columns, added one at a time while kernel ridge's held-out error falls."""
    scaled, chosen, best = StandardScaler().fit_transform(x), list[int](), np.inf
    while len(chosen) < min(_MOST_SELECTED, x.shape[1]):
        others = (column for column in range(x.shape[1]) if column not in chosen)
        error, column = min(
            (sum(search_ridge(scaled[:, [*chosen, c]], y, groups)[2] for y in targets), c) for c in others
        )
        if error > 0.98 * best:
            break
        chosen, best = [*chosen, column], error
    return chosen


def _search_svr(scaled: np.ndarray, y: np.ndarray, groups: np.ndarray | None) -> SVR:
    folds = (
        np.arange(len(y))
        if groups is None or len(set(groups)) < 2
        else np.unique(groups, return_inverse=True)[1]
    )
    folds = folds % 5 if folds.max() >= _MOST_SVR_FOLDS else folds
    distances, trials = cdist(scaled, scaled, "sqeuclidean"), []
    with config_context(skip_parameter_validation=True, assume_finite=True), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        for gamma in GAMMAS:
            kernel = np.exp(-gamma * distances)
            splits = [
                (kernel[~out][:, ~out], y[~out], kernel[out][:, ~out], y[out])
                for out in (folds == f for f in set(folds))
            ]
            for strength, epsilon in ((c, e) for c in STRENGTHS for e in EPSILONS):
                trial = SVR(kernel="precomputed", C=strength, epsilon=epsilon, max_iter=_MOST_SVR_STEPS)
                error = sum(
                    np.abs(trial.fit(k, known).predict(rest) - truth).sum()
                    for k, known, rest, truth in splits
                )
                trials.append((error, gamma, strength, epsilon))
    _, gamma, strength, epsilon = min(trials)
    return SVR(gamma=float(gamma), C=float(strength), epsilon=epsilon, max_iter=_MOST_SVR_STEPS)


def paper_bootstrap(model: str, x: np.ndarray, y: np.ndarray, runs: int) -> dict[str, list[float]]:
    """Median and 95% interval of MAE, RMSE and R2 on the sets that each resample leaves out."""
    random, figures = np.random.default_rng(0), []
    for _ in range(runs):
        drawn = random.integers(len(y), size=len(y))
        if len(left := np.setdiff1d(np.arange(len(y)), drawn)):
            errors = np.round(fit_model(model, x[drawn], y[drawn]).predict(x[left]) * 20) / 20 - y[left]
            spread = y[left].var()
            figures.append(
                [
                    np.abs(errors).mean(),
                    np.sqrt((errors**2).mean()),
                    1 - (errors**2).mean() / spread if spread > 1e-12 else np.nan,
                ]
            )
    columns = (column[np.isfinite(column)] for column in np.reshape(figures, (-1, 3)).T)
    return {
        name: np.quantile(x, [0.5, 0.025, 0.975]).tolist()
        for name, x in zip(("mae", "rmse", "r2"), columns, strict=True)
        if len(x)
    }
