"""Temperature scaling: one number that divides every logit."""

import numpy as np
from scipy.optimize import minimize_scalar

from edgecal.runtime.calibration.tables import Tables, sigmoid
from edgecal.runtime.common import defaults
from edgecal.runtime.errors import EdgecalError
from edgecal.sdk.methods.logistic import thinned
from edgecal.sdk.methods.samples import Fitted, Samples
from edgecal.sdk.scoring.metrics import ece

GRID_STEP = 0.05
GRID = np.round(0.4 + GRID_STEP * np.arange(33), 2)
TEMPERATURE_RANGE = (0.2, 5.0)
PAPER_FLOOR = 0.001
# At T = 2, a raw score of 1e-6 scales up to the paper's floor.
_FLOOR_NEEDED = 1e-6


def ece_by_temperature(logits: np.ndarray, outcomes: np.ndarray, floor: float = 0.0) -> np.ndarray:
    """ECE at each of GRID. A temperature keeps the order, so one matching serves all of them."""
    errors = []
    for temperature in GRID:
        scores = sigmoid(logits / temperature)
        counted = scores > floor if floor else slice(None)
        errors.append(ece(scores[counted], outcomes[counted]))
    return np.array(errors)


def fit_grid(samples: Samples, floor_after_scaling: bool = False) -> Fitted:
    """The paper's search. With `floor_after_scaling`, the temperature also decides what is counted."""
    if floor_after_scaling and (samples.floor is None or samples.floor > _FLOOR_NEEDED):
        raise EdgecalError(
            f"--floor-after-scaling needs a run collected with --floor {_FLOOR_NEEDED:g}; "
            f"this one's floor is {samples.floor or 'unknown'}."
        )
    errors = ece_by_temperature(samples.logit, samples.outcome, PAPER_FLOOR if floor_after_scaling else 0.0)
    details = {"ece_by_temperature": errors.round(6).tolist(), "floor_after_scaling": floor_after_scaling}
    temperature = float(GRID[errors.argmin()])
    return Fitted(Tables(temperature=temperature), details, notes=_limit_notes(temperature, *GRID[[0, -1]]))


def fit_likelihood(samples: Samples) -> Fitted:
    temperature = likeliest_temperature(*thinned(samples))
    return Fitted(Tables(temperature=temperature), notes=_limit_notes(temperature, *TEMPERATURE_RANGE))


def _limit_notes(temperature: float, lowest: float, highest: float) -> tuple[str, ...]:
    """A search that ends at its limit has not found the best value."""
    if not np.isclose(temperature, [lowest, highest], rtol=1e-3).any():
        return ()
    return (
        f"The temperature stopped at {temperature:.2f}, the end of the range searched ({lowest:g} to "
        f"{highest:g}), so a temperature alone does not suit these scores. Try --method {defaults.METHOD}.",
    )


def likeliest_temperature(samples: Samples, weight: np.ndarray) -> float:
    """The one with the least log loss within TEMPERATURE_RANGE."""

    def loss(log_temperature: float) -> float:
        logits = samples.logit * np.exp(-log_temperature)
        return float(weight @ (np.logaddexp(0, logits) - samples.outcome * logits))

    best = minimize_scalar(loss, bounds=np.log(TEMPERATURE_RANGE), method="bounded", options={"xatol": 1e-4})
    if not (best.success and np.isfinite(best.fun)):
        raise EdgecalError(
            f"The search for a temperature did not converge ({best.message}). "
            "Check that the scores are finite, or try --method isotonic."
        )
    return round(float(np.exp(best.x)), 4)
