"""`regressor predict`: what a regressor makes of unlabelled input, and whether it would act."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from edgecal.runtime.adaptation.drift import Drift, Summary, measure_drift
from edgecal.runtime.adaptation.regressor import Adaptation, Regressor
from edgecal.runtime.adaptation.statistics import run_statistics
from edgecal.runtime.calibration.calibrator import Calibrator, load_calibrator
from edgecal.runtime.common import defaults
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.reports import Block
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.metadata import read_spec
from edgecal.runtime.formats.run import Run
from edgecal.sdk.commands.collection import collect
from edgecal.sdk.regressor.sets import check_collected


@dataclass(frozen=True)
class Prediction:
    """A regressor's answer for some frames."""

    values: dict[str, float]
    """The two temperatures, or the slope and the offset, by name."""
    frames: int
    drift: Drift
    adaptation: Adaptation
    """What a detector would do with these values."""

    @property
    def data(self) -> dict[str, Any]:
        return {"prediction": self.values, "drift": asdict(self.drift), "adaptation": asdict(self.adaptation)}


def predict_correction(
    regressor: PathLike,
    source: PathLike | Run,
    *,
    model: PathLike | None = None,
    calibrator: PathLike | Calibrator | None = None,
    limit: int | None = None,
) -> Prediction:
    """Run a regressor on frames that need no labels.

    Args:
        regressor: A file that `fit_regressor` wrote.
        source: A run, or with `model` a folder of images, a video or a camera.
        model: The exported model that looks at `source`. Its calibrator is the default one.
        calibrator: The calibrator to be corrected, against whose frames drift is measured.
        limit: Stop after this many frames.

    Returns:
        The predicted values, the drift, and whether a detector would act on them.

    Raises:
        EdgecalError: An input cannot be read, or the regressor is for another detector or calibrator.
    """
    predictor = Regressor.load(regressor)
    run = _run_of(source, model, limit)
    identity = check_collected([run], least=1)
    if differences := identity.differences(predictor.info.identity):
        raise EdgecalError(
            f"The regressor was trained for another detector ({'; '.join(differences)}). "
            "Train one on this model's runs."
        )
    if calibrator is None and model is not None:
        calibrator = read_spec(model).calibrator
    loaded = None if calibrator is None else load_calibrator(calibrator)
    if loaded and (mismatch := predictor.mismatch(identity, loaded)):
        raise EdgecalError(f"The regressor does not go with this calibrator: {mismatch}.")
    summary = Summary.of(*run_statistics(run))
    values, drift = predictor.predict(summary), measure_drift(summary, loaded.reference if loaded else None)
    decision = predictor.info.decide(summary, drift, values, loaded.correct if loaded else defaults.CORRECT)
    by_name = dict(zip(predictor.info.predicted_values, values.tolist(), strict=True))
    return Prediction(by_name, summary.frames, drift, decision)


def _run_of(source: PathLike | Run, model: PathLike | None, limit: int | None) -> Run:
    if isinstance(source, Run) or Path(source).suffix == ".npz":
        if limit is not None:
            raise EdgecalError("--limit applies to images and video, and a run is used whole. Leave it out.")
        return source if isinstance(source, Run) else Run.load(source)
    if model is None:
        raise EdgecalError(f"{source} is not a run, so a model must look at it first. Name one with --model.")
    return collect(model, source, limit=limit)


def render_prediction(found: Prediction) -> Iterator[Block]:
    values = ", ".join(f"{name} {value:.2f}" for name, value in found.values.items())
    yield f"From {found.frames} frames: {values}."
    if found.drift.distance is not None:
        yield f"Drift: {found.drift.reason}."
    action = "adapt" if found.adaptation.active else "not adapt"
    yield f"A detector would {action}: {found.adaptation.reason}."
