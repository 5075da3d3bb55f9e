"""`regressor predict`: what a regressor makes of unlabelled input, and whether it would act."""

from dataclasses import asdict
from pathlib import Path

from edgecal.runtime.adaptation.drift import Summary, measure_drift
from edgecal.runtime.adaptation.regressor import Regressor
from edgecal.runtime.adaptation.statistics import run_statistics
from edgecal.runtime.backends.ort import read_spec
from edgecal.runtime.calibration.calibrator import Calibrator, load_calibrator
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.reports import Report
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.run import Run
from edgecal.sdk.commands.collection import collect


def predict_correction(
    regressor: PathLike,
    source: PathLike | Run,
    *,
    model: PathLike | None = None,
    calibrator: PathLike | Calibrator | None = None,
    limit: int | None = None,
) -> Report:
    """`source` is a run, or with `model` images or video. A calibrator adds the drift check."""
    predictor = Regressor.load(regressor)
    if isinstance(source, Run) or Path(source).suffix == ".npz":
        run = source if isinstance(source, Run) else Run.load(source)
    elif model is None:
        raise EdgecalError(
            f"{source} is not a run, so name the exported model that should look at it: --model."
        )
    else:
        run = collect(model, source, limit=limit)
    if run.logits is None or run.info.identity is None:
        raise EdgecalError("That run holds no logits. Make it with 'edgecal collect'.")
    if differences := run.info.identity.differences(predictor.info.identity):
        raise EdgecalError(f"The regressor was trained for another detector ({'; '.join(differences)}).")
    loaded = load_calibrator(calibrator) if calibrator else read_spec(model).calibrator if model else None
    if loaded and (mismatch := predictor.mismatch(run.info.identity, loaded)):
        raise EdgecalError(f"The regressor does not go with this calibrator: {mismatch}.")
    summary = Summary.of(*run_statistics(run))
    prediction, drift = (
        predictor.predict(summary),
        measure_drift(summary, loaded.reference if loaded else None),
    )
    decision = predictor.info.decide(summary, drift, prediction, loaded.correct if loaded else "0.5")
    names = (
        ("slope", "offset")
        if predictor.info.tables
        else ("temperature at IoU 0.5", "temperature at IoU 0.75")
    )
    values = dict(zip(names, prediction.tolist(), strict=True))
    blocks = [
        f"From {summary.frames} frames: "
        f"{', '.join(f'{name} {value:.2f}' for name, value in values.items())}.",
        *([f"Drift: {drift.reason}."] if loaded else []),
        f"A detector would {'adapt' if decision.active else 'abstain'}: {decision.reason}.",
    ]
    return Report({"prediction": values, "drift": asdict(drift), "adaptation": asdict(decision)}, blocks)
