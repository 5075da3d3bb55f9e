"""Every method beside netcal, and how many labelled images each needs. Figures are on `test`."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from common import arguments, print_table

from edgecal.runtime import Run
from edgecal.runtime.calibration.tables import sigmoid
from edgecal.sdk import evaluate
from edgecal.sdk.methods import METHODS, RAW, fitter
from edgecal.sdk.methods.samples import Samples
from edgecal.sdk.reports import plots
from edgecal.sdk.runs.results import read_results
from edgecal.sdk.scoring.comparison import Comparison
from edgecal.sdk.scoring.matching import Correctness, Matcher
from edgecal.sdk.scoring.metrics import TITLES, measure
from edgecal.sdk.scoring.validation import calibrated_scores

HALF = Correctness.parse(0.5)
SETS = ("coco_world_n", "voc_yolov3")
COUNTS, DRAWS = (25, 100, 400), 8
BASELINES = ("platt", "shared-platt", "isotonic", "box-size", "temperature", "temperature-nll")


def split(data: Path, name: str) -> tuple[Run, Run]:
    folder = data / "detections" / name
    fit, test = (
        read_results(folder / f"{x}_detections.json", folder / f"{x}.json").run for x in ("fit", "test")
    )
    return fit, test


def netcal_scores(fit: Run, test: Run, method: str, box_aware: bool) -> np.ndarray:
    """Pooled over the classes, on the score and, if box-aware, the relative centre and size."""
    from netcal import binning, scaling

    def features(run: Run) -> np.ndarray:
        found = run.survivors
        corners = found.xyxy.reshape(-1, 2, 2) / run.image_sizes[found.image][:, None]
        columns = [sigmoid(found.logit)[:, None], corners.mean(axis=1), corners[:, 1] - corners[:, 0]]
        return np.clip(np.hstack(columns if box_aware else columns[:1]), 1e-6, 1 - 1e-6)

    outcome, counted = Matcher(fit).outcomes(fit.survivors.logit, HALF)
    make = {
        "logistic": scaling.LogisticCalibration,
        "beta": scaling.BetaCalibration,
        "histogram": partial(binning.HistogramBinning, 15),
    }
    model = make[method](detection=True).fit(features(fit)[counted], outcome[counted].astype(int))
    return np.asarray(model.transform(features(test)), float).ravel()


def side_by_side(name: str, fit: Run, test: Run) -> None:
    samples = Samples.of(Matcher(fit), HALF)

    def ours(method: str, **options: str) -> np.ndarray:
        return calibrated_scores(fitter(method, **options)(samples).tables, test.survivors)

    entries: dict[str, Callable[[], np.ndarray]] = {method: partial(ours, method) for method in METHODS}
    entries |= {
        f"box-size by {x}": partial(ours, "box-size", criterion=x) for x in ("ap", "brier", "log-loss")
    }
    for method, box_aware in (("logistic", True), ("beta", True), ("histogram", False)):
        entries[f"netcal {method}{', box-aware' * box_aware}"] = partial(
            netcal_scores, fit, test, method, box_aware
        )
    scores, seconds = {RAW: sigmoid(test.survivors.logit)}, {RAW: ""}
    for title, run in entries.items():
        start = time.perf_counter()
        scores[title], seconds[title] = run(), f"{time.perf_counter() - start:.1f}"
    found = Comparison(Matcher(test), HALF, scores, name)
    metrics = ("working_ece", "size_ece", "size_ece_floor", "brier", "ap50", "map")
    rows = [
        [title, *(found.text(title, metric, interval=False) for metric in metrics)]
        + [found.text(title, metric, "splines") if title != "splines" else "" for metric in ("brier", "ap50")]
        + [seconds[title]]
        for title in scores
    ]
    header = [
        "Method",
        *(TITLES[metric] for metric in metrics),
        "Brier less splines'",
        "AP50 less splines'",
        "Fit, s",
    ]
    print_table(found.title, header, rows)


def by_image_count(name: str, fit: Run, test: Run, plot) -> None:
    samples, matcher = Samples.of(Matcher(fit), HALF), Matcher(test)

    def figures(scores: np.ndarray) -> list[float]:
        found = measure(matcher, scores, HALF, np.ones((1, matcher.images)))
        return [100 * found[metric][0] for metric in ("brier", "map")]

    raw, means = figures(sigmoid(test.survivors.logit)), {}
    for method in ("splines", *BASELINES):
        draws = [
            [
                samples[
                    np.isin(
                        samples.image, np.random.default_rng(seed).permutation(len(fit.image_names))[:count]
                    )
                ]
                for seed in range(DRAWS)
            ]
            for count in COUNTS
        ]
        means[method] = np.mean(
            [
                [figures(calibrated_scores(fitter(method)(x).tables, test.survivors)) for x in own]
                for own in draws
            ],
            axis=1,
        )
        plot.plot(
            COUNTS, means[method][:, 0], marker="o", ms=3, lw=2.5 if method == "splines" else 1, label=method
        )
    plot.axhline(raw[0], color="grey", ls=":", label=RAW)
    plot.set(title=name, xscale="log", xlabel="labelled images", ylabel="Brier score, %")
    plot.set_xticks(COUNTS, map(str, COUNTS))
    plot.minorticks_off()
    best = [min(BASELINES, key=lambda method: means[method][row, 0]) for row in range(len(COUNTS))]
    rows = [
        [
            count,
            f"{raw[0]:.3f}",
            f"{means[other][row, 0]:.3f} ({other})",
            f"{brier:.3f}",
            f"{ap - raw[1]:+.2f}",
        ]
        for row, (count, other, (brier, ap)) in enumerate(zip(COUNTS, best, means["splines"], strict=True))
    ]
    print_table(
        f"{name}, means of {DRAWS} draws",
        ["Images", "Brier, raw", "best baseline", "splines", "Change in mAP"],
        rows,
    )


if __name__ == "__main__":
    options = arguments(__doc__).parse_args()
    runs = {name: split(options.data, name) for name in SETS}
    for name, pair in runs.items():
        side_by_side(name, *pair)
    real = options.data / "detections/coco_yolo_world_s"
    table = evaluate(detections=real / "detections.json", labels=real / "labels.json", compare=True).blocks[0]
    print_table(f"Real YOLO-World-S output. {table.title}", table.columns, table.rows)
    figure, axes = plots.new_figure(len(SETS))
    for (name, pair), plot in zip(runs.items(), axes, strict=True):
        by_image_count(name, *pair, plot)
    figure.set_size_inches(9.5, 3.4)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    options.work.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.work / "labelled-images.png", dpi=100)
