"""Fitting and judging calibrators."""

from typing import Any

from edgecal.sdk.commandline.common import (
    BACKEND,
    CALIBRATOR,
    DATASET,
    JSON,
    MODEL,
    RUNS,
    Parsed,
    call,
    choice,
    command,
    flag,
    option,
    output,
    show_report,
    together,
)
from edgecal.sdk.commandline.exporting import FROZEN, GRAPH
from edgecal.sdk.commandline.labels import DATA, RESULTS

CORRECT = option("--correct", "What correct means: an IoU threshold, 0.5:0.95 or iou. [0.5]")
METHOD = together(
    option(
        "--method",
        "splines, size-splines, box-size, isotonic, platt, shared-platt, "
        "temperature or temperature-nll. [splines]",
    ),
    CORRECT,
    choice("--criterion", "How box-size picks its bins. [mse]", "mse", "ap", "brier", "log-loss"),
    flag("--floor-after-scaling", "The temperature paper's protocol; needs --floor 1e-6 when collecting."),
    flag("--training-images", "The images are ones that the detector was trained on."),
)
GOALS = together(
    option("--want-precision", "Store a threshold named precision that guarantees this.", float),
    option("--want-recall", "Store a threshold named recall that guarantees this.", float),
    option("--guarantee", "The confidence of those guarantees. [0.9]", float),
)


@command
@together(MODEL, DATASET, output("The calibrated model."), DATA, METHOD, GOALS, GRAPH, FROZEN, BACKEND, JSON)
def calibrate(as_json: bool = False, **options: Any) -> None:
    """Collect, fit, export and report in one step."""
    show_report(call("sdk.calibrate", options), as_json)


@command
@together(RUNS, output("The calibrator, a .json file."), RESULTS, METHOD, GOALS, JSON)
def fit(as_json: bool = False, **options: Any) -> None:
    """Fit a calibrator on runs or on a results file."""
    show_report(call("sdk.fit", options).report, as_json)


@command
@together(RUNS, RESULTS, CALIBRATOR, flag("--compare", "Cross-validate every method."), CORRECT)
@together(option("--html", "Write the report with its plots here.", metavar="FILE"), JSON)
def evaluate(as_json: bool = False, **options: Any) -> None:
    """Measure calibration and accuracy."""
    show_report(call("sdk.evaluate", options), as_json)


@command
@together(MODEL, DATASET, output("The ensemble, a .json file."))
@option(
    "--scales",
    "Of the input size. [0.75,1,1.25]",
    Parsed("a,b,c", lambda text: [*map(float, text.split(","))]),
)
@together(DATA, METHOD, GRAPH, JSON)
def tta(as_json: bool = False, **options: Any) -> None:
    """Calibrate test-time augmentation over several scales."""
    show_report(call("sdk.fit_tta", options), as_json)


COMMANDS = (
    calibrate,
    fit,
    evaluate,
    tta,
)
