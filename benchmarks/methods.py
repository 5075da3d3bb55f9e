"""Every method beside its peers, by subgroup and by the number of images. Figures are on `test`."""

from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from common import arguments, print_table
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from edgecal import sdk
from edgecal.runtime import Detector, Run
from edgecal.runtime.calibration.tables import SMALLEST_SIZE, sigmoid
from edgecal.sdk.methods import METHODS, RAW, fitter
from edgecal.sdk.methods.samples import Samples
from edgecal.sdk.reports import plots
from edgecal.sdk.runs.results import read_results
from edgecal.sdk.scoring.comparison import Comparison
from edgecal.sdk.scoring.matching import COCO_THRESHOLDS, Correctness, Matcher
from edgecal.sdk.scoring.metrics import SIZE_NAMES, TITLES, WORKING_SCORE, measure, size_groups
from edgecal.sdk.scoring.ranking import average_precision
from edgecal.sdk.scoring.validation import CrossValidation, calibrated_scores

HALF = Correctness.parse(0.5)
SETS = ("coco_world_n", "voc_yolov3", "coco_owlvit")
COUNTS, DRAWS = (25, 100, 400), 5
COST_FRAMES, COST_ROUNDS = 30, 4
BASELINES = ("platt", "shared-platt", "isotonic", "box-size", "temperature")
DEFAULT, FAIR_PEER = "splines", "beta logistic, size and context"
METRICS = ("working_ece", "size_ece", "size_ece_floor", "brier", "ap50", "map")
# By how many boxes of the class the frame has above the working score.
CROWDING = {"Lone": (1, 1), "2 to 4": (2, 4), "5 or more": (5, np.inf)}


@cache
def split(data: Path, name: str) -> tuple[Run, Run]:
    folder = data / "detections" / name
    fit, test = (read_results(folder / f"{x}_detections.json", folder / f"{x}.json") for x in ("fit", "test"))
    return fit.run, test.run


def stand_in_runs(data: Path, work: Path, **options: object) -> tuple[Run, Run]:
    """On COCO's `fit` and `test` images, collected once."""

    def run(part: str) -> Run:
        path = work / f"runs/{part}-{'-'.join(map(str, options.values()))}.npz"
        if path.exists():
            return Run.load(path)
        return sdk.collect(data / "models/world_n_coco80.onnx", data / f"coco/{part}.json", path, **options)

    return run("fit"), run("test")


def our_scores(fit: Run, test: Run, method: str, **options: str) -> np.ndarray:
    tables = fitter(method, **options)(Samples.of(Matcher(fit), HALF)).tables
    return calibrated_scores(tables, test.survivors)


def beta_logistic_scores(fit: Run, test: Run) -> np.ndarray:
    """The fair peer: beta calibration's two terms, log size, and every context feature that we get."""

    def terms(run: Run) -> np.ndarray:
        found = run.survivors
        log_scores = [-np.logaddexp(0, -found.logit), -np.logaddexp(0, found.logit)]
        log_size = np.log(np.maximum(found.size, SMALLEST_SIZE))
        return np.column_stack([*log_scores, log_size, *found.context.values()])

    outcome, counted = Matcher(fit).outcomes(fit.survivors.logit, HALF)
    scaler = StandardScaler().fit(terms(fit))
    model = LogisticRegression(solver="newton-cholesky", tol=1e-8)
    model.fit(scaler.transform(terms(fit))[counted], outcome[counted])
    return model.predict_proba(scaler.transform(terms(test)))[:, 1]


def netcal_scores(fit: Run, test: Run, method: str) -> np.ndarray:
    """Pooled over the classes. The scaling methods also get the box's relative centre and size."""
    from netcal import binning, scaling

    def features(run: Run) -> np.ndarray:
        found = run.survivors
        corners = found.xyxy.reshape(-1, 2, 2) / run.image_sizes[found.image][:, None]
        columns = [sigmoid(found.logit)[:, None], corners.mean(axis=1), corners[:, 1] - corners[:, 0]]
        return np.clip(np.hstack(columns[:1] if method == "histogram" else columns), 1e-6, 1 - 1e-6)

    outcome, counted = Matcher(fit).outcomes(fit.survivors.logit, HALF)
    make = {
        "logistic": scaling.LogisticCalibration,
        "beta": scaling.BetaCalibration,
        "histogram": partial(binning.HistogramBinning, 15),
    }
    model = make[method](detection=True).fit(features(fit)[counted], outcome[counted].astype(int))
    return np.asarray(model.transform(features(test)), float).ravel()


def figure_rows(matcher: Matcher, scores: dict[str, np.ndarray]) -> list[list[str]]:
    rows = []
    for title, own in scores.items():
        found = measure(matcher, own, HALF, np.ones((1, matcher.images)))
        rows.append([title, *(f"{100 * found[x][0]:.{3 if x == 'brier' else 2}f}" for x in METRICS)])
    return rows


def subgroup_gaps(matcher: Matcher, scores: np.ndarray) -> list[str]:
    """Mean confidence less the share correct above the working score, with a 95% margin over scenes."""
    found, (outcome, counted) = matcher.run.survivors, matcher.outcomes(scores, HALF)
    working = scores > WORKING_SCORE
    frame_and_class = found.image.astype(np.int64) * matcher.classes + found.class_id
    company = np.bincount(frame_and_class, working)[frame_and_class]
    groups = [(company >= least) & (company <= most) for least, most in CROWDING.values()]
    groups += [size_groups(found.xyxy) == index for index in range(len(SIZE_NAMES))]
    cells = []
    for rows in (group & working & counted for group in groups):
        errors = (scores - outcome)[rows]
        by_scene = np.bincount(matcher.scenes[found.image[rows]], errors - errors.mean())
        cells.append(f"{100 * errors.mean():+.1f} ± {196 * np.linalg.norm(by_scene) / len(errors):.1f}")
    return cells


def the_default(data: Path, work: Path) -> None:
    """Against the raw scores and the fair peer, with paired intervals, and by subgroup."""
    pairs = {"stand-in, from images": stand_in_runs(data, work)} | {name: split(data, name) for name in SETS}
    figures, differences, gaps = [], [], []
    for name, (fit, test) in pairs.items():
        matcher = Matcher(test)
        scores = {
            RAW: sigmoid(test.survivors.logit.astype(float)),
            FAIR_PEER: beta_logistic_scores(fit, test),
            DEFAULT: our_scores(fit, test, DEFAULT),
        }
        found = Comparison(matcher, HALF, scores, name)
        figures += [
            [name, title, *(found.text(title, x, interval=False) for x in METRICS)] for title in scores
        ]
        paired = (
            found.text(DEFAULT, x, other) for other in (RAW, FAIR_PEER) for x in ("brier", "ap50", "map")
        )
        differences.append([name, *paired])
        gaps += [[name, title, *subgroup_gaps(matcher, scores[title])] for title in (RAW, DEFAULT)]
    print_table("The default", ["", "Scores", *(TITLES[x] for x in METRICS)], figures)
    header = [f"{TITLES[x]}, from {other}" for other in (RAW, "the peer") for x in ("brier", "ap50", "map")]
    print_table("Its paired differences", ["", *header], differences)
    print_table("Confidence less share correct", ["", "Scores", *CROWDING, *SIZE_NAMES], gaps)


def cross_validated_gaps(data: Path, work: Path) -> None:
    """The same gaps on the other images. Where the two disagree, it is the images that differ."""
    runs = {"stand-in, from images": stand_in_runs(data, work)[0], SETS[0]: split(data, SETS[0])[0]}
    rows = []
    for name, run in runs.items():
        folds = CrossValidation(Matcher(run), HALF)
        rows.append([name, *subgroup_gaps(folds.matcher, folds.scores(fitter(DEFAULT)))])
    print_table("Confidence less share correct, cross-validated on `fit`", ["", *CROWDING, *SIZE_NAMES], rows)


def graph_cost(data: Path, work: Path) -> None:
    """The stand-in's graph with and without calibration, in turn on the same frames."""
    source, models = (
        data / "models/world_n_coco80.onnx",
        [work / "cost-with.onnx", work / "cost-without.onnx"],
    )
    if not models[1].exists():
        sdk.export(source, models[0], calibrator=sdk.fit(stand_in_runs(data, work)[0]).calibrator)
        sdk.export(source, models[1], no_calibration=True)
    rows = []
    for threads in (1, 2):
        detectors = [Detector(model, threads=threads, monitor=False) for model in models]
        frames = [detectors[0].prepare(x) for x in sorted((data / "coco/images").iterdir())[:COST_FRAMES]]
        seconds = np.zeros((COST_ROUNDS, len(frames), len(models)))
        for turn, index in np.ndindex(seconds.shape[:2]):
            for which in (0, 1) if (turn + index) % 2 else (1, 0):
                detectors[which](frames[index])
                seconds[turn, index, which] = detectors[which].graph_seconds
        ours, without = 1000 * seconds.min(axis=0).mean(axis=0)
        rows.append([threads, f"{without:.2f}", f"{ours:.2f}", f"{ours / without - 1:.1%}"])
    print_table("The graph, ms a frame", ["Threads", "Without", "With calibration", "Cost"], rows)


def other_methods(data: Path, _: Path) -> None:
    entries: dict[str, Callable[[Run, Run], np.ndarray]] = {
        method: partial(our_scores, method=method) for method in METHODS if method != DEFAULT
    }
    for criterion in ("ap", "brier", "log-loss"):
        entries[f"box-size by {criterion}"] = partial(our_scores, method="box-size", criterion=criterion)
    if find_spec("netcal"):
        entries |= {
            f"netcal {x}": partial(netcal_scores, method=x) for x in ("logistic", "beta", "histogram")
        }
    for name in SETS:
        fit, test = split(data, name)
        rows = figure_rows(Matcher(test), {title: scores(fit, test) for title, scores in entries.items()})
        print_table(name, ["Method", *(TITLES[x] for x in METRICS)], rows)


def real_yolo_world(data: Path, _: Path) -> None:
    folder = data / "detections/coco_yolo_world_s"
    folds = CrossValidation(
        Matcher(read_results(folder / "detections.json", folder / "labels.json").run), HALF
    )
    scores = {
        method: folds.scores(fitter(method)) for method in (DEFAULT, "size-splines", "platt", "shared-platt")
    }
    found = folds.comparison(scores)
    rows = [
        [title, *(found.text(title, x, interval=False) for x in METRICS), found.text(title, "brier", RAW)]
        for title in found.scores
    ]
    print_table(found.title, ["Method", *(TITLES[x] for x in METRICS), "Brier, from raw"], rows)


def by_image_count(data: Path, work: Path) -> None:
    figure, axes = plots.new_figure(len(SETS))
    rows = [
        row for name, plot in zip(SETS, axes, strict=True) for row in _counts(name, *split(data, name), plot)
    ]
    header = ["", "Images", "Brier, raw", "best baseline", DEFAULT, "its worst draw", "Change in mAP"]
    print_table(f"Means of {DRAWS} draws", header, rows)
    figure.set_size_inches(11, 3.2)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    work.mkdir(parents=True, exist_ok=True)
    figure.savefig(work / "labelled-images.png", dpi=100)


def _counts(name: str, fit: Run, test: Run, plot) -> list[list[object]]:
    samples, matcher = Samples.of(Matcher(fit), HALF), Matcher(test)
    orders = [np.random.default_rng(seed).permutation(len(fit.image_names)) for seed in range(DRAWS)]

    def brier(scores: np.ndarray) -> float:
        outcome, counted = matcher.outcomes(scores, HALF)
        return 100 * float(((scores - outcome)[counted] ** 2).mean())

    def mean_ap(scores: np.ndarray) -> float:
        every_image = np.ones((1, matcher.images))
        return (
            100
            * average_precision(matcher, scores, COCO_THRESHOLDS, every_image, matcher.objects[None]).mean()
        )

    raw, rows = sigmoid(test.survivors.logit), []
    means: dict[str, list[float]] = {method: [] for method in (DEFAULT, *BASELINES)}
    for count in COUNTS:
        draws = [samples[np.isin(samples.image, order[:count])] for order in orders]
        scores = {
            x: [calibrated_scores(fitter(x)(own).tables, test.survivors) for own in draws] for x in means
        }
        losses = {method: [brier(own) for own in scores[method]] for method in means}
        for method, own in losses.items():
            means[method].append(float(np.mean(own)))
        best = min(BASELINES, key=lambda method: means[method][-1])
        change = np.mean([mean_ap(own) for own in scores[DEFAULT]]) - mean_ap(raw)
        cells = [f"{brier(raw):.3f}", f"{means[best][-1]:.3f} ({best})", f"{means[DEFAULT][-1]:.3f}"]
        rows.append([name, count, *cells, f"{max(losses[DEFAULT]):.3f}", f"{change:+.2f}"])
    for method, own in means.items():
        plot.plot(COUNTS, own, marker="o", ms=3, lw=2.5 if method == DEFAULT else 1, label=method)
    plot.axhline(brier(raw), color="grey", ls=":", label=RAW)
    plot.set(title=name, xscale="log", xlabel="labelled images", ylabel="Brier score, %")
    plot.set_xticks(COUNTS, map(str, COUNTS))
    plot.minorticks_off()
    return rows


PARTS = {
    "default": the_default,
    "gaps": cross_validated_gaps,
    "cost": graph_cost,
    "others": other_methods,
    "real": real_yolo_world,
    "counts": by_image_count,
}

if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    for part in options.only:
        PARTS[part](options.data, options.work)
