"""`regressor fit`: from labelled runs to a validated ONNX file."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from threadpoolctl import threadpool_limits

from edgecal.runtime.adaptation.regressor import TEMPERATURE_IOUS, RegressorInfo
from edgecal.runtime.calibration.calibrator import Calibrator, load_calibrator
from edgecal.runtime.common import kinds
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.outputs import Outputs
from edgecal.runtime.common.reports import Block, Table
from edgecal.runtime.errors import EdgecalError
from edgecal.sdk.regressor.conversion import to_onnx
from edgecal.sdk.regressor.learning import Learnt, Recipe
from edgecal.sdk.regressor.models import Intervals, paper_bootstrap
from edgecal.sdk.regressor.options import DEFAULT_BOOTSTRAP, DEFAULT_FEATURES, DEFAULT_MODEL, DEFAULT_SUBSETS
from edgecal.sdk.regressor.sets import BOTH_HALVES, ImageSet, check_collected, image_sets
from edgecal.sdk.regressor.validation import (
    CONSTANT,
    GUARDED,
    LEFT_ALONE,
    ORACLE,
    UNGUARDED,
    Validation,
    validate,
)
from edgecal.sdk.runs.joining import Runs, load_runs, paths_among

# The search takes time cubic in the number of image sets.
MOST_SETS = 600
_LEAST_FOR_BOOTSTRAP = 5


@dataclass(frozen=True)
class RegressorFit:
    """What `fit_regressor` wrote, and how it did on domains that it had not seen."""

    path: Path
    info: RegressorInfo
    image_sets: int
    validation: Validation
    bootstrap: dict[str, Intervals] | None
    """The temperature paper's bootstrap by IoU threshold, if it was run."""

    @property
    def data(self) -> dict[str, Any]:
        data = asdict(self.validation) | {"predicts": self.info.predicts, "features": self.info.features}
        if self.bootstrap is not None:
            data["bootstrap"] = self.bootstrap
        return data


def fit_regressor(
    runs: Runs,
    output: PathLike,
    *,
    calibrator: PathLike | Calibrator | None = None,
    features: str = DEFAULT_FEATURES,
    model: str = DEFAULT_MODEL,
    subsets: int = DEFAULT_SUBSETS,
    bootstrap: int | None = None,
    overwrite: bool = False,
) -> RegressorFit:
    """Train a regressor that corrects scores from unlabelled frames, and validate it on unseen domains.

    Args:
        runs: Two or more labelled runs of one detector, as `derive_domains` and `collect` make them.
        output: The ONNX file to write.
        calibrator: Learn a slope and an offset on top of this. Without one, or with one that is only a
            temperature for IoU 0.5 or 0.75, learn the temperature itself.
        features: "rich", "select", or the temperature paper's "moments", "quantiles" or "best3".
        model: "krr" (kernel ridge), "svr" (support vectors) or "gpr" (Gaussian process).
        subsets: How many more sets of images to draw from each run.
        bootstrap: Resamples in the paper's bootstrap of a temperature. By default 1,000, and none for "svr".
        overwrite: Whether `output` may replace a file that is not a regressor.

    Returns:
        The file's description and its validation. A regressor that fails validation is written too,
        and always abstains.

    Raises:
        EdgecalError: The runs are too few, unlabelled or from different detectors, the calibrator is for
            another detector, or `output` cannot be written.
    """
    file = Outputs([calibrator, *paths_among(runs)], overwrite).claim(output, kinds.REGRESSOR)
    loaded = load_runs(runs)
    identity = check_collected(loaded, least=2)
    if len(loaded) * (subsets + 1) > MOST_SETS:
        raise EdgecalError(
            f"{len(loaded)} runs with {subsets} subsets each make more than {MOST_SETS} sets of images, "
            "which would take too long. Lower --subsets."
        )
    bound = None if calibrator is None else load_calibrator(calibrator).bound_to(identity)
    recipe = Recipe.of(identity, bound, features, model)
    sets = image_sets(loaded, bound, subsets)
    if bootstrap is None:
        bootstrap = 0 if model == "svr" else DEFAULT_BOOTSTRAP
    # The matrices are small, so threads would only wait for each other.
    with threadpool_limits(1):
        learnt, info, validation = train(sets, recipe)
        intervals = None if recipe.tables else _bootstrap(sets, learnt.columns, model, bootstrap)
    file.write(to_onnx(learnt.pipelines, learnt.shift, info))
    return RegressorFit(Path(output), info, len(sets), validation, intervals)


def train(sets: Sequence[ImageSet], recipe: Recipe) -> tuple[Learnt, RegressorInfo, Validation]:
    """The regressor from all of `sets`, with the description that says whether it may act."""
    validation, learnt = validate(sets, recipe), Learnt(sets, recipe)
    info = msgspec.structs.replace(learnt.info, validated=validation.validated, validation=str(validation))
    return learnt, info, validation


def _bootstrap(
    sets: Sequence[ImageSet], columns: list[int], model: str, draws: int
) -> dict[str, Intervals] | None:
    whole_runs = [one for one in sets if one.half == BOTH_HALVES]
    if not draws or len(whole_runs) < _LEAST_FOR_BOOTSTRAP:
        return None
    x = np.array([one.features[columns] for one in whole_runs])
    temperatures = np.array([one.best for one in whole_runs]).T
    return {
        iou: paper_bootstrap(model, x, y, draws)
        for iou, y in zip(TEMPERATURE_IOUS, temperatures, strict=True)
    }


def render_fit(fit: RegressorFit) -> Iterator[Block]:
    found, predicted = fit.validation, fit.info.predicted_values
    rows = []
    for way in (LEFT_ALONE, CONSTANT, UNGUARDED, GUARDED, ORACLE):
        misses = [f"{miss:.3f}" for miss in found.mae[way]] if way in found.mae else ["-" for _ in predicted]
        rows.append([way, *misses, f"{found.working_ece[way]:.2f}", f"{found.ece[way]:.2f}"])
    header = ["", *(f"Mean error, {name}" for name in predicted), "Working ECE", "ECE"]
    yield Table(f"On {found.held_out}: {found.domains} domains", header, rows)
    yield (
        f"'{CONSTANT}' always applies the training sets' mean correction, and '{ORACLE}' the best one, "
        f"which takes labels to know. With its guards, the regressor left {found.abstained:.0%} of the "
        f"image sets alone, and made {found.harmed:.0%} of the domains worse."
    )
    if fit.bootstrap is not None:
        yield _bootstrap_table(fit.bootstrap)
    if fit.info.validated:
        verdict = "It did better than leaving the scores alone, so --adapt will use it."
    else:
        verdict = "It did not do better than leaving the scores alone, so --adapt will change nothing."
    features = ", ".join(fit.info.features)
    yield f"Wrote {fit.path}: {fit.info.model} on {features}, from {fit.image_sets} image sets. {verdict}"


def _bootstrap_table(bootstrap: dict[str, Intervals]) -> Table:
    def cell(interval: list[float] | None) -> str:
        return "-" if interval is None else "{:.3f} [{:.3f}, {:.3f}]".format(*interval)

    rows = [[iou, *(cell(x.get(name)) for name in ("mae", "rmse", "r2"))] for iou, x in bootstrap.items()]
    title = "The paper's bootstrap, which flatters: near copies of a run fall on both sides"
    return Table(title, ["IoU", "MAE", "RMSE", "R2"], rows)
