"""`regressor fit`: from labelled runs to a validated ONNX file."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
from threadpoolctl import threadpool_limits

from edgecal.runtime.adaptation.drift import Summary
from edgecal.runtime.adaptation.regressor import RegressorInfo, is_temperature_only, tables_digest
from edgecal.runtime.calibration.calibrator import Calibrator, load_calibrator
from edgecal.runtime.common.files import PathLike, check_output, write_bytes
from edgecal.runtime.common.reports import Report, Table
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.run import Run
from edgecal.sdk.regressor.conversion import to_onnx
from edgecal.sdk.regressor.learning import HARM, Learnt, Recipe, summarise, validate, whole_runs
from edgecal.sdk.regressor.models import paper_bootstrap
from edgecal.sdk.regressor.sets import ImageSet, check_collected, image_sets
from edgecal.sdk.runs.joining import Runs, load_runs, paths_among

# The search takes time cubic in the number of image sets.
MOST_SETS = 600
_LEAST_FOR_BOOTSTRAP = 5


def fit_regressor(
    runs: Runs,
    output: PathLike,
    *,
    calibrator: PathLike | Calibrator | None = None,
    features: str = "rich",
    model: str = "krr",
    subsets: int = 8,
    bootstrap: int | None = None,
) -> Report:
    """With a calibrator that has tables, learn a residual on top of it; otherwise the temperature."""
    check_output(output, *paths_among(runs), None if isinstance(calibrator, Calibrator) else calibrator)
    loaded = load_runs(runs)
    check_collected(loaded, least=2)
    if len(loaded) * (subsets + 1) > MOST_SETS:
        raise EdgecalError(
            f"{len(loaded)} runs with {subsets} subsets each pass the limit of {MOST_SETS} sets. "
            "Lower --subsets."
        )
    recipe, bound = make_recipe(loaded[0], calibrator, features, model)
    sets = image_sets(loaded, bound, subsets)
    # The matrices are small, so threads would only wait for each other.
    with threadpool_limits(1):
        learnt, info, figures = train(sets, recipe)
        whole, draws = whole_runs(sets), (0 if model == "svr" else 1000) if bootstrap is None else bootstrap
        if recipe.tables is None and draws and len(whole) >= _LEAST_FOR_BOOTSTRAP:
            x, best = (
                np.array([one.features[learnt.columns] for one in whole]),
                np.array([one.best for one in whole]),
            )
            figures["bootstrap"] = {
                iou: paper_bootstrap(model, x, y, draws)
                for iou, y in zip(("0.5", "0.75"), best.T, strict=True)
            }
    write_bytes(output, to_onnx(learnt.pipelines, learnt.shift, info))
    verdict = (
        "It may adapt, under its guards."
        if info.validated
        else "It will abstain, since validation did not favour it."
    )
    written = f"Wrote {output}: {model} on {', '.join(info.features)}, from {len(sets)} image sets. {verdict}"
    return Report(
        figures | {"predicts": info.predicts, "features": info.features},
        [*report_blocks(figures, info), written],
    )


def make_recipe(
    run: Run, calibrator: PathLike | Calibrator | None, features: str, model: str
) -> tuple[Recipe, Calibrator | None]:
    identity = run.info.identity
    assert identity is not None
    bound = None if calibrator is None else load_calibrator(calibrator).bound_to(identity)
    if bound is None or is_temperature_only(bound):
        return Recipe(features, model, identity, None, bound.correct if bound else "0.5"), bound
    if bound.reference is None:
        raise EdgecalError(
            "A residual needs a calibrator that was fitted on a run of at least 24 images from 'collect'."
        )
    return Recipe(
        features,
        model,
        identity,
        tables_digest(bound.tables),
        bound.correct,
        Summary.of_reference(bound.reference),
    ), bound


def train(sets: Sequence[ImageSet], recipe: Recipe) -> tuple[Learnt, RegressorInfo, dict[str, Any]]:
    how, trials = validate(sets, recipe)
    figures: dict[str, Any] = summarise(trials) | {"held_out": how}
    learnt = Learnt(sets, recipe)
    before, after = (figures["working_ece"][name] for name in ("left alone", "with guards"))
    summary = (
        f"on {how}, working ECE went from {before:.2f} to {after:.2f}, "
        f"and rose by over {HARM} in {figures['harmed']:.0%} of {figures['domains']} domains"
    )
    return (
        learnt,
        msgspec.structs.replace(learnt.info, validated=figures["validated"], validation=summary),
        figures,
    )


def report_blocks(figures: dict[str, Any], info: RegressorInfo) -> Iterator[Table | str]:
    targets = ("slope", "offset") if info.tables else ("T at IoU 0.5", "T at IoU 0.75")
    rows = [
        [
            name,
            *(f"{x:.3f}" for x in figures["mae"].get(name, ())),
            *("", "")[: 2 * (name not in figures["mae"])],
        ]
        + [f"{figures[error][name]:.2f}" for error in ("working_ece", "ece")]
        for name in ("left alone", "constant", "regressor", "with guards", "oracle")
    ]
    header = ["", *(f"MAE, {target}" for target in targets), "Working ECE", "ECE"]
    yield Table(f"On {figures['held_out']}: {figures['domains']} domains", header, rows)
    yield (
        f"With guards it abstained on {figures['abstained']:.0%} of the sets, "
        f"and harmed {figures['harmed']:.0%} of the domains."
    )
    if "bootstrap" in figures:
        rows = [
            [
                iou,
                *(
                    "{:.3f} [{:.3f}, {:.3f}]".format(*found[name]) if name in found else "-"
                    for name in ("mae", "rmse", "r2")
                ),
            ]
            for iou, found in figures["bootstrap"].items()
        ]
        title = "The paper's bootstrap, which flatters: near copies of a run fall on both sides"
        yield Table(title, ["IoU", "MAE", "RMSE", "R2"], rows)
