"""The label-free regressor's commands."""

from typing import Any

import click

from edgecal.sdk.commandline.common import (
    BACKEND,
    CALIBRATOR,
    COUNT,
    DATASET,
    JSON,
    MODEL,
    RUNS,
    Command,
    call,
    choice,
    option,
    output,
    show_report,
    together,
)
from edgecal.sdk.commandline.labels import DATA


@click.group()
def regressor() -> None:
    """Predict the temperature without labels."""


@regressor.command("compare", cls=Command)
@together(RUNS, option("--html", "Write the four plots here.", metavar="FILE"), JSON)
def compare_logits(as_json: bool = False, **options: Any) -> None:
    """Compare the runs' logit distributions, pair by pair."""
    show_report(call("sdk.compare_logits", options), as_json)


@regressor.command("domains", cls=Command)
@together(MODEL, DATASET, output("A folder for the runs."), DATA)
@together(option("--limit", "Use only this many images. [300]", COUNT), BACKEND, JSON)
def derive_domains(as_json: bool = False, **options: Any) -> None:
    """Collect runs on blurred, noisy, darker, compressed and more distant copies of a data set."""
    show_report(call("sdk.derive_domains", options), as_json)


@regressor.command("fit", cls=Command)
@together(RUNS, output("The regressor, an .onnx file."))
@option(
    "--calibrator",
    "Train on top of this calibrator. Without tables, it predicts the temperature.",
    metavar="FILE",
)
@choice(
    "--features",
    "The paper's three sets, ours, or forward selection. [rich]",
    "moments",
    "quantiles",
    "best3",
    "rich",
    "select",
)
@choice("--model", "Kernel ridge, support vectors or Gaussian process. [krr]", "krr", "svr", "gpr")
@option("--subsets", "Image and class subsets drawn from each run. [8]", click.IntRange(0, 100))
@together(option("--bootstrap", "Runs of the paper's bootstrap. [1000; svr 0]", click.IntRange(0)), JSON)
def fit_regressor(as_json: bool = False, **options: Any) -> None:
    """Train a regressor on labelled runs, and validate it on unseen domains."""
    show_report(call("sdk.fit_regressor", options), as_json)


@regressor.command("predict", cls=Command)
@together(click.argument("regressor"), click.argument("source"))
@option("--model", "The exported model, if SOURCE is images or video rather than a run.")
@together(CALIBRATOR, option("--limit", "Stop after this many frames.", COUNT), JSON)
def predict_correction(as_json: bool = False, **options: Any) -> None:
    """Run a regressor on unlabelled input."""
    show_report(call("sdk.predict_correction", options), as_json)


COMMANDS = (regressor,)
