"""The label-free regressor's commands."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from edgecal.sdk.commandline.common import (
    BACKEND,
    CALIBRATOR,
    COUNT,
    DATASET,
    JSON,
    MODEL,
    OVERWRITE,
    RUNS,
    Command,
    choice,
    option,
    output,
    paper_option,
    show,
    together,
)
from edgecal.sdk.commandline.labels import DATA
from edgecal.sdk.regressor import options as settings

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from edgecal.sdk.datasets.options import LabelKeywords


@click.group()
def regressor() -> None:
    """Correct scores for a change of conditions, without labels."""


@regressor.command("compare", cls=Command)
@together(RUNS, option("--html", "Write the four plots here.", metavar="FILE"), OVERWRITE, JSON)
def compare_logits(
    runs: Sequence[str], html: str | None = None, overwrite: bool = False, as_json: bool = False
) -> None:
    """Compare the runs' logit distributions, pair by pair."""
    from edgecal import sdk
    from edgecal.sdk.regressor.distributions import render_comparison

    show(sdk.compare_logits(runs, html=html, overwrite=overwrite), render_comparison, as_json)


@regressor.command("domains", cls=Command)
@together(MODEL, DATASET, output("A folder for the runs."), DATA)
@option("--limit", f"Use only this many images. [{settings.DEFAULT_DOMAIN_IMAGES}]", COUNT)
@together(BACKEND, OVERWRITE, JSON)
def derive_domains(
    model: str,
    dataset: str,
    output: str,
    limit: int = settings.DEFAULT_DOMAIN_IMAGES,
    backend: str | None = None,
    threads: int | None = None,
    overwrite: bool = False,
    as_json: bool = False,
    **options: "Unpack[LabelKeywords]",
) -> None:
    """Collect runs on blurred, noisy, darker, compressed and more distant copies of a data set."""
    from edgecal import sdk
    from edgecal.sdk.regressor.domains import render_domains

    domains = sdk.derive_domains(
        model, dataset, output, limit=limit, backend=backend, threads=threads, overwrite=overwrite, **options
    )
    show(domains, render_domains, as_json)


@regressor.command("fit", cls=Command)
@together(RUNS, output("The regressor, an .onnx file."))
@option("--calibrator", "Learn a correction on top of this one. [learn the temperature]", metavar="FILE")
@choice(
    "--features",
    f"The temperature paper's three sets, ours, or forward selection. [{settings.DEFAULT_FEATURES}]",
    *settings.FEATURE_SETS,
)
@choice(
    "--model",
    f"Kernel ridge, support vectors or Gaussian process. [{settings.DEFAULT_MODEL}]",
    *settings.MODELS,
)
@option(
    "--subsets",
    f"More sets of images to draw from each run. [{settings.DEFAULT_SUBSETS}]",
    click.IntRange(0, 100),
)
@paper_option(
    "--bootstrap",
    f"Resamples in the temperature paper's bootstrap. [{settings.DEFAULT_BOOTSTRAP}; none for svr]",
    click.IntRange(0),
)
@together(OVERWRITE, JSON)
def fit_regressor(
    runs: Sequence[str],
    output: str,
    calibrator: str | None = None,
    features: str = settings.DEFAULT_FEATURES,
    model: str = settings.DEFAULT_MODEL,
    subsets: int = settings.DEFAULT_SUBSETS,
    bootstrap: int | None = None,
    overwrite: bool = False,
    as_json: bool = False,
) -> None:
    """Train a regressor on labelled runs, and validate it on unseen domains."""
    from edgecal import sdk
    from edgecal.sdk.regressor.training import render_fit

    fit = sdk.fit_regressor(
        runs,
        output,
        calibrator=calibrator,
        features=features,
        model=model,
        subsets=subsets,
        bootstrap=bootstrap,
        overwrite=overwrite,
    )
    show(fit, render_fit, as_json)


@regressor.command("predict", cls=Command)
@together(click.argument("regressor"), click.argument("source"))
@option("--model", "The exported model, if SOURCE is images or video rather than a run.")
@together(CALIBRATOR, option("--limit", "Stop after this many frames.", COUNT), JSON)
def predict_correction(
    regressor: str,
    source: str,
    model: str | None = None,
    calibrator: str | None = None,
    limit: int | None = None,
    as_json: bool = False,
) -> None:
    """Run a regressor on unlabelled input."""
    from edgecal import sdk
    from edgecal.sdk.regressor.prediction import render_prediction

    found = sdk.predict_correction(regressor, source, model=model, calibrator=calibrator, limit=limit)
    show(found, render_prediction, as_json)


COMMANDS = (regressor,)
