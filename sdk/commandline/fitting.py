"""Fitting and judging calibrators."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import click

from edgecal.runtime.common import defaults
from edgecal.sdk.commandline.common import (
    BACKEND,
    CALIBRATOR,
    DATASET,
    JSON,
    MODEL,
    OVERWRITE,
    RUNS,
    Parsed,
    command,
    flag,
    option,
    output,
    paper_option,
    show,
    together,
)
from edgecal.sdk.commandline.exporting import FROZEN, GRAPH
from edgecal.sdk.commandline.labels import CHECK, DATA, RESULTS
from edgecal.sdk.methods import METHODS

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from edgecal.sdk.commands.augmentation import TtaKeywords
    from edgecal.sdk.commands.calibration import CalibrateKeywords
    from edgecal.sdk.commands.evaluation import EvaluateKeywords
    from edgecal.sdk.commands.fitting import FitCallKeywords

_CORRECT = "What counts as correct: an IoU threshold, 0.5:0.95 or iou."
METHOD = together(
    option("--method", f"{', '.join(METHODS)}. [{defaults.METHOD}]", metavar="NAME"),
    option("--correct", f"{_CORRECT} [{defaults.CORRECT}]", metavar="IOU"),
    paper_option(
        "--criterion", "How box-size picks its bins. [mse]", click.Choice(["mse", "ap", "brier", "log-loss"])
    ),
    paper_option(
        "--floor-after-scaling",
        "The temperature paper's protocol; needs --floor 1e-6 when collecting.",
        is_flag=True,
    ),
    paper_option("--training-images", "The images are ones that the detector was trained on.", is_flag=True),
)
GOALS = together(
    *(
        option(
            f"--want-{figure}",
            f"Store a threshold named {figure} that promises it: for all classes pooled (0.8), "
            "or for each one named (person=0.8,car=0.6).",
            metavar="GOAL",
        )
        for figure in ("precision", "recall")
    ),
    option("--guarantee", f"The confidence of each promise. [{defaults.GUARANTEE}]", float),
)
PRIOR = option("--prior", "For answers: the calibrator to start from. [the model's own]", metavar="FILE")
PRINTING = together(flag("--details", "Also print the specialist metrics, and each class."), JSON)


@command
@together(MODEL, DATASET, output("The calibrated model."), DATA, CHECK, METHOD, GOALS, PRIOR)
@together(GRAPH, FROZEN, BACKEND, OVERWRITE, PRINTING)
def calibrate(
    model: str,
    dataset: str,
    output: str,
    backend: str | None = None,
    threads: int | None = None,
    overwrite: bool = False,
    details: bool = False,
    as_json: bool = False,
    **options: Unpack[CalibrateKeywords],
) -> None:
    """Collect, fit, export and report in one step."""
    from edgecal import sdk

    result = sdk.calibrate(
        model, dataset, output, backend=backend, threads=threads, overwrite=overwrite, **options
    )
    from edgecal.sdk.commands.calibration import render_calibration

    show(result, lambda shown: render_calibration(shown, details), as_json)


@command
@together(RUNS, output("The calibrator, a .json file."), RESULTS, CHECK, METHOD, GOALS, PRIOR)
@together(OVERWRITE, PRINTING)
def fit(
    runs: tuple[str, ...],
    output: str,
    detections: str | None = None,
    labels: str | None = None,
    overwrite: bool = False,
    details: bool = False,
    as_json: bool = False,
    **options: Unpack[FitCallKeywords],
) -> None:
    """Fit a calibrator on runs or on a results file."""
    from edgecal.sdk.commands import fitting

    result = fitting.fit(runs, output, detections=detections, labels=labels, overwrite=overwrite, **options)
    show(result, partial(fitting.render_fit, details=details), as_json)


@command
@together(RUNS, RESULTS, CHECK, CALIBRATOR)
@option("--model", "A model to run on the data set or footage given.", metavar="FILE")
@option(
    "--threshold",
    "Print each class's precision and recall here: 0.5, f1 or person=0.5,car=0.3.",
    metavar="THRESHOLD",
)
@flag("--compare", "Cross-validate every method.")
@option("--correct", f"{_CORRECT} [the calibrator's, or {defaults.CORRECT}]", metavar="IOU")
@together(option("--html", "Write the report with its plots here.", metavar="FILE"), OVERWRITE, PRINTING)
def evaluate(
    runs: tuple[str, ...],
    detections: str | None = None,
    labels: str | None = None,
    model: str | None = None,
    calibrator: str | None = None,
    threshold: str | None = None,
    compare: bool = False,
    correct: str | None = None,
    html: str | None = None,
    overwrite: bool = False,
    details: bool = False,
    as_json: bool = False,
    **options: Unpack[EvaluateKeywords],
) -> None:
    """Measure calibration and accuracy or, without labels, drift.

    Give it runs, a results file, or a model followed by a data set or footage.
    """
    from edgecal.sdk.commands import evaluation
    from edgecal.sdk.reports.rendering import render_findings

    result = evaluation.evaluate(
        runs,
        detections=detections,
        labels=labels,
        model=model,
        calibrator=calibrator,
        threshold=threshold,
        compare=compare,
        correct=correct,
        html=html,
        overwrite=overwrite,
        **options,
    )
    show(result, partial(render_findings, details=details), as_json)


@command
@together(MODEL, DATASET, output("The ensemble, a .json file."))
@option(
    "--scales",
    f"Of the input size. [{','.join(f'{scale:g}' for scale in defaults.TTA_SCALES)}]",
    Parsed("a,b,c", lambda text: [*map(float, text.split(","))]),
)
@together(DATA, CHECK, METHOD, GRAPH, OVERWRITE, PRINTING)
def tta(
    model: str,
    dataset: str,
    output: str,
    scales: Sequence[float] = defaults.TTA_SCALES,
    overwrite: bool = False,
    details: bool = False,
    as_json: bool = False,
    **options: Unpack[TtaKeywords],
) -> None:
    """Calibrate test-time augmentation over several scales."""
    from edgecal.sdk.commands import augmentation

    result = augmentation.fit_tta(model, dataset, output, scales=scales, overwrite=overwrite, **options)
    show(result, partial(augmentation.render_tta, details=details), as_json)


COMMANDS = (calibrate, fit, evaluate, tta)
