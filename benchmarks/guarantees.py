"""How often promises and intervals hold, by simulation, and how well frames are grouped into scenes."""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import arguments, print_table

from edgecal.runtime import Run
from edgecal.runtime.calibration.tables import logit, sigmoid
from edgecal.runtime.formats.run import Labels, RunInfo, Survivors
from edgecal.sdk.methods import RAW, fitter
from edgecal.sdk.methods.samples import Samples
from edgecal.sdk.runs.joining import join_runs, select_images
from edgecal.sdk.runs.results import read_results
from edgecal.sdk.scoring.comparison import Comparison
from edgecal.sdk.scoring.guarantees import lower_bound, safe_threshold
from edgecal.sdk.scoring.matching import Correctness, Matcher
from edgecal.sdk.scoring.metrics import WORKING_SCORE, ece
from edgecal.sdk.scoring.scenes import scene_index
from edgecal.sdk.scoring.thresholds import Sweep
from edgecal.sdk.scoring.validation import CrossValidation, calibrated_scores

HALF, CONFIDENCE = Correctness.parse(0.5), 0.9
# The figure, the class (None for all pooled) and the goal.
GOALS = (
    ("precision", None, 0.9),
    ("precision", None, 0.7),
    ("recall", None, 0.6),
    ("precision", "person", 0.9),
    ("recall", "person", 0.8),
    ("recall", "car", 0.4),
)


def load(data: Path, name: str, split: str) -> Run:
    folder = data / "detections" / name
    return read_results(folder / f"{split}_detections.json", folder / f"{split}.json").run


def sweeps(matcher: Matcher, scores: np.ndarray) -> dict[str | None, Sweep]:
    names = matcher.run.info.class_names
    return {
        name: Sweep.of(matcher, scores, 0.5, name and names.index(name))
        for name in {goal[1] for goal in GOALS}
    }


def outcome(sample: Sweep, truth: Sweep, figure: str, goal: float) -> tuple[float, float]:
    """Whether the promise held on `truth`, and its share of the other figure that the best threshold has."""
    threshold = safe_threshold(sample, figure, goal, CONFIDENCE)
    if threshold is None:
        return np.nan, np.nan
    hits = truth.hits.sum(axis=0)
    precision, recall = hits / np.maximum(truth.reported.sum(axis=0), 1), hits / truth.objects.sum()
    promised, other = (precision, recall) if figure == "precision" else (recall, precision)
    place = truth.thresholds.tolist().index(threshold)
    best = other[(promised >= goal) & (recall > 0.01)].max()
    return float(promised[place] >= goal), other[place] / best


def summary(images: int, outcomes: np.ndarray) -> list[list[object]]:
    """`outcomes` is (trials, goals, 2). A refusal breaks no promise."""
    rows = []
    for (figure, name, goal), (held, kept) in zip(GOALS, outcomes.transpose(1, 2, 0), strict=True):
        given = np.isfinite(held)
        shares = [f"{share:.1%}" for share in (given.mean(), (held == 0).mean())]
        other = f"{kept[given].mean():.0%}" if given.any() else "-"
        rows.append([images, f"{figure} {goal}, {name or 'pooled'}", *shares, other])
    return rows


HEADER = ["Images", "Wanted", "Given", "Broken", "Other figure, of its best"]


def fixed_tables(fit: Run, test: Run, trials: int) -> None:
    """The search and the bound alone. The test images are the population, so the truth is exact."""
    tables = fitter("splines")(Samples.of(Matcher(fit), HALF)).tables
    truth, rows = sweeps(Matcher(test), calibrated_scores(tables, test.survivors)), []
    for images in (50, 100, 400):
        outcomes = []
        for drawn in np.random.default_rng(0).integers(len(truth[None].hits), size=(trials, images)):
            columns = ("hits", "reported", "expected_hits", "objects")
            sample = {
                name: replace(x, **{c: getattr(x, c)[drawn] for c in columns}) for name, x in truth.items()
            }
            outcomes.append(
                [outcome(sample[name], truth[name], figure, goal) for figure, name, goal in GOALS]
            )
        rows += summary(images, np.array(outcomes))
    print_table(f"Fixed tables, {trials} trials", HEADER, rows)


def whole_fit(pool: Run, images: int, trials: int) -> None:
    """As `fit` does it: thresholds from held-out scores, used with tables from all of the images."""
    outcomes, fit = [], fitter("splines")
    for seed in range(trials):
        chosen = np.random.default_rng(seed).permutation(len(pool.image_names)) < images
        folds, rest = (
            CrossValidation(Matcher(select_images(pool, chosen)), HALF),
            select_images(pool, ~chosen),
        )
        sample = sweeps(folds.matcher, folds.scores(fit))
        truth = sweeps(Matcher(rest), calibrated_scores(fit(folds.samples).tables, rest.survivors))
        outcomes.append([outcome(sample[name], truth[name], figure, goal) for figure, name, goal in GOALS])
    print_table(f"Whole fits, {trials} trials", HEADER, summary(images, np.array(outcomes)))


def hard_cases(trials: int = 4000) -> None:
    """The bound on made-up scenes whose true share is 0.9, as the boxes of a scene grow more alike."""
    random, rows = np.random.default_rng(0), []
    cases = ("Independent boxes", "Scenes differ", "Whole scenes fail", "Rare crowds fail")
    for case in cases:
        broken = []
        for scenes in (10, 50, 200):
            shape = (scenes, trials)
            totals, chance = random.geometric(0.25, shape), np.full(shape, 0.9)
            if case == "Scenes differ":
                chance = random.beta(1.8, 0.2, shape)
            elif case == "Whole scenes fail":
                chance = random.random(shape) < 0.9
            elif case == "Rare crowds fail":
                # One scene in a hundred has 44 boxes, which are a tenth of all boxes.
                chance = random.random(shape) > 0.01
                totals = np.where(chance, totals, 44)
            bound = lower_bound(random.binomial(totals, chance), totals, CONFIDENCE)
            broken.append(f"{(bound > 0.9).mean():.1%}")
        rows.append([case, *broken])
    print_table("Bound above the truth", ["Case", "10 scenes", "50", "200"], rows)


def made_up(scores: np.ndarray, right: np.ndarray, per_image: int) -> Run:
    """Boxes that do not touch, each with a label if it is `right`."""
    count, random = len(scores), np.random.default_rng(0)
    image = np.arange(count, dtype=np.int32) // per_image
    corners = np.column_stack([np.arange(count) % per_image * 100, random.uniform(0, 900, count)])
    xyxy, classes = (
        np.hstack([corners, corners + random.uniform(9, 99, (count, 2))]),
        np.zeros(count, np.int32),
    )
    found = Survivors(image, classes, xyxy, logit(scores), np.full(count, 0.1, np.float32), {})
    labels = Labels(image[right], classes[right], xyxy[right], np.zeros(right.sum(), bool), np.ones(1, bool))
    images = count // per_image
    sizes = np.column_stack([np.full(images, 100 * per_image), 1000 + np.arange(images)])
    return Run(RunInfo(class_names=("a",)), np.arange(images).astype(str), sizes, found, labels)


def ece_intervals(trials: int) -> None:
    random, rows = np.random.default_rng(0), []
    grid = np.linspace(WORKING_SCORE, 1, 10_000)[1:-1]
    for shift in (0, 0.15, 1):
        truth, covered = 100 * ece(grid, sigmoid(logit(grid) + shift)), []
        for boxes in (200, 2000):
            inside = []
            for _ in range(trials):
                scores = random.choice(grid, boxes)
                right = random.random(boxes) < sigmoid(logit(scores) + shift)
                both = {RAW: scores, "true": sigmoid(logit(scores) + shift)}
                found = Comparison(Matcher(made_up(scores, right, 5)), HALF, both, "")
                level, change = found.figure(RAW, "working_ece"), found.figure("true", "working_ece", RAW)
                inside.append(
                    [abs(level.value - truth) <= level.margin, abs(change.value + truth) <= change.margin]
                )
            covered.append(" / ".join(f"{share:.0%}" for share in np.mean(inside, axis=0)))
        rows.append([f"{truth:.1f}", *covered])
    print_table(
        f"Working ECE / its change covered, {trials} trials", ["True ECE", "200 boxes", "2,000"], rows
    )


def folds_and_scenes(data: Path) -> None:
    rows = []
    for name in ("coco_world_n", "coco_owlvit", "voc_yolov3"):
        matcher = Matcher(load(data, name, "fit"))
        folds = CrossValidation(matcher, HALF)
        change = folds.comparison({"platt": folds.scores(fitter("platt"))}).text("platt", "ap50", RAW)
        rows.append([name, matcher.images, matcher.scene_count, change])
    print_table("Unrelated photos", ["Data", "Images", "Scenes", "AP50 change by platt"], rows)


def grouping_time() -> None:
    rows = []
    for images in (10_000, 100_000):
        random = np.random.default_rng(0)
        run = made_up(np.full(images * 24, 0.5), np.zeros(images * 24, bool), 24)
        thumbnails = random.standard_normal((images, 257), np.float32)
        run = replace(run, thumbnails=thumbnails / np.linalg.norm(thumbnails, axis=1, keepdims=True))
        start = time.process_time()
        scenes = scene_index(run).max() + 1
        rows.append([images, scenes, f"{time.process_time() - start:.1f}"])
    print_table("Grouping", ["Images", "Scenes", "CPU seconds"], rows)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--parts", nargs="+", default=["bound", "fits", "intervals", "scenes"])
    given = parser.parse_args()
    splits = [load(given.data, "coco_world_n", split) for split in ("fit", "test")]
    if "bound" in given.parts:
        fixed_tables(*splits, trials=1000)
        hard_cases()
    if "fits" in given.parts:
        whole_fit(join_runs(splits), images=100, trials=100)
    if "intervals" in given.parts:
        ece_intervals(trials=200)
    if "scenes" in given.parts:
        folds_and_scenes(given.data)
        grouping_time()
