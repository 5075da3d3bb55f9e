"""What yes-or-no answers buy. Answers are simulated from the `fit` labels, and figures are on `test`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import arguments, print_table
from scipy.linalg import block_diag

from edgecal import sdk
from edgecal.runtime import Calibrator, Run
from edgecal.runtime.calibration.tables import Tables, sigmoid
from edgecal.runtime.formats.run import NO, UNSURE, YES
from edgecal.sdk.methods import DEFAULT_METHOD, fitter
from edgecal.sdk.methods.samples import Samples, image_folds
from edgecal.sdk.reports import plots
from edgecal.sdk.reviewing import settings
from edgecal.sdk.reviewing.answers import Answer, AnswersFile, Scope, StoredFrame, detector_digest
from edgecal.sdk.reviewing.model import general
from edgecal.sdk.reviewing.model.correction import Learner
from edgecal.sdk.reviewing.model.estimates import precise_threshold
from edgecal.sdk.reviewing.model.evidence import Answered
from edgecal.sdk.reviewing.model.starts import Prior, general_start, starts_for
from edgecal.sdk.reviewing.questions import Candidates, Chooser, Draw, is_time_to_refit, rivals_of
from edgecal.sdk.runs.joining import select_images
from edgecal.sdk.runs.results import read_results
from edgecal.sdk.scoring.matching import Correctness, Matcher
from edgecal.sdk.scoring.metrics import WORKING_SCORE, ece
from edgecal.sdk.scoring.validation import calibrated_scores

HALF = Correctness.parse(0.5)
SEEDS, WRONG = range(10), 0.05
COUNTS, CURVE_COUNTS, BOXED_IMAGES = (50, 200, 400), (25, 50, 100, 200, 400, 800), (10, 25, 50, 100)
CLASS_MAPS = {"home": "sofa=couch,table=dining table", "kitti": "pedestrian=person"}


def results(data: Path, name: str) -> tuple[Run, Run]:
    folder = data / "detections" / name
    fit, test = (
        read_results(folder / f"{x}_detections.json", folder / f"{x}.json").run for x in ("fit", "test")
    )
    return fit, test


def collected(
    data: Path, work: Path, name: str, dataset: str, model: str = "world_n_coco80", **options
) -> Run:
    if not (path := work / f"{name}.run.npz").exists():
        sdk.collect(data / f"models/{model}.onnx", data / dataset, path, **options)
    return Run.load(path)


def seeded_split(run: Run) -> tuple[Run, Run]:
    """Six tenths to fit, for the sets that come without a split."""
    count = len(run.image_names)
    to_fit = np.random.default_rng(0).permutation(count) < 0.6 * count
    return select_images(run, to_fit), select_images(run, ~to_fit)


class Judge:
    def __init__(self, test: Run) -> None:
        self.matcher, self.found = Matcher(test), test.survivors

    def __call__(self, tables: Tables) -> np.ndarray:
        """Working ECE and Brier score, in percent."""
        scores = calibrated_scores(tables, self.found)
        outcome, counted = self.matcher.outcomes(scores, HALF)
        working = counted & (scores > WORKING_SCORE)
        return 100 * np.array(
            [ece(scores[working], outcome[working]), np.mean((scores - outcome)[counted] ** 2)]
        )


def from_boxes(run: Run) -> Tables:
    return fitter(DEFAULT_METHOD)(Samples.of(Matcher(run), HALF)).tables


class Simulation:
    """`review` and `fit` on a stored run. A box that the labels leave open gets "unsure"."""

    def __init__(self, run: Run, eligible: np.ndarray | None = None, prior: Prior | None = None) -> None:
        self.run = run = select_images(run, np.arange(len(run.image_names)) < settings.FRAMES)
        self.eligible = run.labels.labelled if eligible is None else eligible
        outcome, counted = Matcher(run).outcomes(run.survivors.logit, HALF)
        self.truth = np.where(counted, outcome.astype(int), UNSURE)
        self.starts = starts_for(run, prior, self.eligible)
        self.candidates = Candidates.of(run, self.starts[0], self.eligible)

    def ask(self, count: int, seed: int, wrong: float = 0.0) -> tuple[list[Draw], np.ndarray]:
        random, chooser = np.random.default_rng(seed), Chooser(self.candidates)
        draws, said, followed = [], [], 0
        while len(draws) < count and (drawn := chooser.draw(random)):
            truth = self.truth[drawn.row]
            draws.append(drawn)
            said.append(YES + NO - truth if random.random() < wrong and truth != UNSURE else truth)
            if is_time_to_refit(len(draws), followed):
                chooser.follow(np.array([draw.row for draw in draws]), np.array(said))
                followed = len(draws)
        return draws, np.array(said, int)

    def learner(self, draws: Sequence[Draw], said: np.ndarray) -> Learner:
        rows = np.array([draw.row for draw in draws], int)[said != UNSURE]
        return Learner(self.starts, self.run.survivors, rows, said[said != UNSURE] == YES)

    def tables(self, counts: Sequence[int], seed: int, wrong: float = 0.0) -> list[Tables]:
        """The choice of a question does not depend on how many follow, so one sitting serves every count."""
        draws, said = self.ask(max(counts), seed, wrong)
        return [self.learner(draws[:count], said[:count]).fit().tables(self.run) for count in counts]

    def answered(self, draws: Sequence[Draw], said: np.ndarray) -> Answered:
        """By way of an answers file, which works out each answer's weight."""
        run, found, names = self.run, self.run.survivors, self.run.info.class_names
        answers = [
            Answer(
                frame=int(found.image[draw.row]),
                class_name=names[found.class_id[draw.row]],
                xyxy=tuple(found.xyxy[draw.row].tolist()),
                rivals=tuple(map(tuple, rivals_of(run, draw.row).tolist())),
                correct=None if answer == UNSURE else bool(answer),
                scope=0,
                chance=draw.chance,
                frames=draw.frames,
                copies=draw.copies,
            )
            for draw, answer in zip(draws, said, strict=True)
        ]
        frames = [StoredFrame("", "", *size) for size in run.image_sizes.tolist()]
        scopes = [Scope(detector_digest(run.info.identity), names)]
        stored = AnswersFile(source="", frames=frames, scopes=scopes, answers=answers)
        return Answered.of(replace(run, labels=stored.labels()))


def mean_figures(simulation: Simulation, judge: Judge, counts: Sequence[int], wrong: float) -> np.ndarray:
    """(counts, 3): the means over the seeds, and the standard error of the first."""
    figures = np.array([list(map(judge, simulation.tables(counts, seed, wrong))) for seed in SEEDS])
    return np.column_stack([figures.mean(axis=0), figures[..., 0].std(axis=0, ddof=1) / np.sqrt(len(SEEDS))])


def quality(name: str, fit: Run, test: Run, plot: Path | None = None) -> None:
    judge, simulation = Judge(test), Simulation(fit)
    raw, full = judge(Tables()), judge(from_boxes(fit))
    counts = CURVE_COUNTS if plot else COUNTS
    curves = {wrong: mean_figures(simulation, judge, counts, wrong) for wrong in (0.0, WRONG)}

    def cells(figures: np.ndarray) -> list[str]:
        error = f" ({figures[2]:.1f})" if len(figures) > 2 else ""
        return [
            f"{figures[0]:.2f}{error}",
            f"{figures[1]:.3f}",
            f"{(raw[1] - figures[1]) / (raw[1] - full[1]):.0%}",
        ]

    rows = [["Raw", *cells(raw), "", "", ""]]
    rows += [[f"{n} answers", *cells(curves[0][i]), *cells(curves[WRONG][i])] for i, n in enumerate(counts)]
    boxed = [boxed_images(fit, judge, count) for count in BOXED_IMAGES] if plot else []
    rows += [
        [f"{count} boxed images, {boxes:.0f} boxes", *cells(figures), "", "", ""]
        for count, (boxes, figures) in zip(BOXED_IMAGES, boxed, strict=False)
    ]
    rows.append([f"All {len(fit.image_names)} boxed images", *cells(full), "", "", ""])
    header = ["Working ECE", "Brier", "Share of gain"]
    print_table(name, ["", *header, *(f"{title}, 5% wrong" for title in header)], rows)
    if plot:
        draw_curves(plot, curves, boxed, raw, full)


def boxed_images(fit: Run, judge: Judge, count: int) -> tuple[float, np.ndarray]:
    images = len(fit.image_names)
    parts = [select_images(fit, np.random.default_rng(seed).permutation(images) < count) for seed in SEEDS]
    figures = np.mean([judge(from_boxes(part)) for part in parts], axis=0)
    return float(np.mean([len(part.labels.image) for part in parts])), figures


def draw_curves(path: Path, curves: dict, boxed: list, raw: np.ndarray, full: np.ndarray) -> None:
    figure, axes = plots.new_figure(2)
    for column, (plot, title) in enumerate(zip(axes, ("working ECE, %", "Brier score, %"), strict=True)):
        plot.plot(CURVE_COUNTS, curves[0][:, column], "o-", color="#1769aa", label="simulated answers")
        plot.plot(
            CURVE_COUNTS,
            curves[WRONG][:, column],
            "o--",
            color="#1769aa",
            mfc="white",
            label="5% of them wrong",
        )
        points = [(boxes, figures[column]) for boxes, figures in boxed]
        plot.plot(*np.transpose(points), "s-", color="#c2571a", label="10, 25, 50, 100 boxed images")
        plot.axhline(raw[column], color="grey", ls=":", label="raw")
        plot.axhline(full[column], color="black", lw=0.8, label="all boxed images")
        plot.set(xscale="log", xlabel="answers, or drawn boxes", ylabel=title)
        plot.set_xticks(CURVE_COUNTS, map(str, CURVE_COUNTS))
        plot.minorticks_off()
    axes[0].legend(fontsize=8, loc="upper right", bbox_to_anchor=(1, 0.94))
    figure.savefig(path, dpi=110)


def new_prompts(fit: Run, test: Run, seeds: Iterable[int] = SEEDS, counts: Sequence[int] = (10, 20)) -> None:
    """Each eighth of the classes in turn has no labels. Each of them is then reviewed on its own."""
    samples, matcher, names = Samples.of(Matcher(fit), HALF), Matcher(test), fit.info.class_names
    seeds, found = list(seeds), test.survivors
    shared, answered = np.zeros(len(found)), np.zeros((len(seeds), len(counts), len(found)))
    exhausted = shared.copy()
    eighth = image_folds(np.arange(len(names)), 8)
    for part in range(8):
        tables = fitter(DEFAULT_METHOD)(samples[eighth[samples.class_id] != part]).tables
        prior = Prior(Calibrator(method=DEFAULT_METHOD, class_names=names, tables=tables), tables)
        for index in np.flatnonzero(eighth == part):
            rows = np.flatnonzero(found.class_id == index)
            shared[rows] = calibrated_scores(tables, found, rows)
            simulation = Simulation(fit, np.arange(len(names)) == index, prior)
            every = simulation.candidates.rows[simulation.truth[simulation.candidates.rows] != UNSURE]
            learner = Learner(
                simulation.starts, simulation.run.survivors, every, simulation.truth[every] == YES
            )
            exhausted[rows] = calibrated_scores(learner.fit().tables(simulation.run), found, rows)
            for number, seed in enumerate(seeds):
                own = simulation.tables(counts, seed * len(names) + index)
                answered[number][:, rows] = [calibrated_scores(x, found, rows) for x in own]

    def figures(scores: np.ndarray) -> np.ndarray:
        outcome, counted = matcher.outcomes(scores, HALF)
        working = counted & (scores > WORKING_SCORE)
        return 100 * np.array(
            [ece(scores[working], outcome[working]), np.mean((scores - outcome)[counted] ** 2)]
        )

    table = {"No labels: the shared curve": figures(shared)}
    for column, count in enumerate(counts):
        table[f"{count} answers"] = np.mean([figures(scores[column]) for scores in answered], axis=0)
    table["An answer on every box"] = figures(exhausted)
    table["All labels"] = figures(calibrated_scores(from_boxes(fit), found))
    worst, best = table["No labels: the shared curve"][1], table["All labels"][1]
    rows = [
        [name, f"{x[0]:.2f}", f"{x[1]:.3f}", f"{(worst - x[1]) / (worst - best):.0%}"]
        for name, x in table.items()
    ]
    print_table("A prompt without labels", ["The prompt has", "Working ECE", "Brier", "Gap closed"], rows)


def honesty(
    name: str, fit: Run, test: Run, trials: int = 40, goals: Sequence[float] = (0.7, 0.8)
) -> list[str]:
    """How often the report and a promise hold on `test`. Each trial has 200 answers on new frames."""
    judge, errors, covered, kept = Judge(test), [], [], {goal: [] for goal in goals}
    for seed in range(trials):
        order = np.random.default_rng(seed).permutation(len(fit.image_names))
        simulation = Simulation(select_images(fit, order < settings.FRAMES))
        draws, said = simulation.ask(settings.QUESTIONS, seed)
        answered, learner = simulation.answered(draws, said), simulation.learner(draws, said)
        tables, sure = learner.fit().tables(simulation.run), said != UNSURE
        scores = calibrated_scores(tables, simulation.run.survivors, answered.rows)
        scores[sure] = learner.held_out_scores(answered.scene[sure])
        on_test = calibrated_scores(tables, judge.found)
        outcome, counted = judge.matcher.outcomes(on_test, HALF)
        truth = 100 * outcome[counted & (on_test > WORKING_SCORE)].mean()
        working = answered.sample[sure & (scores > WORKING_SCORE)]
        estimate = working.share_right()
        errors.append([100 * working.correct.mean() - truth, estimate.value - truth])
        covered.append(abs(estimate.value - truth) <= estimate.margin)
        for goal in goals:
            if (threshold := precise_threshold(answered.sample, scores, goal, 0.9)[0]) is not None:
                kept[goal].append(outcome[counted & (on_test >= threshold)].mean() >= goal)
    bias = [f"{value:+.1f}" for value in np.mean(errors, axis=0)]
    promises = [f"{sum(kept[goal])} of {len(kept[goal])}" for goal in goals]
    return [name, *bias, f"{sum(covered)} of {trials}", *promises]


def general_terms(runs: Sequence[Run]) -> None:
    """Print the constants of sdk/reviewing/model/general.py. The first run has every feature."""
    likely = runs[0].survivors.logit > -2.2
    knots = {
        name: np.linspace(*np.quantile(values[likely], [0.02, 0.98]).round(2), general.KNOTS)
        for name, values in runs[0].survivors.context.items()
    }
    shared, own, parts = [], [], []
    for run in runs:
        samples = Samples.of(Matcher(run), HALF)
        parts.append(part := samples[samples.score > 0.03])
        values = {name: part.context.get(name, np.zeros(len(part))) for name in knots}
        hats = [np.interp(values[name], x, hat) for name, x in knots.items() for hat in np.eye(general.KNOTS)]
        statistics = general.class_statistics(run.survivors, part.classes)[part.class_id]
        shared.append(np.column_stack([*hats, statistics]))
        # Each detector has a curve of its own over score and size.
        x, size = part.logit, np.log(np.maximum(part.size, 0.01) / 0.15)
        own.append(np.column_stack([x**0, x, np.maximum(x, 0), size, size * x, size**2]))
    matrix = np.hstack([np.vstack(shared), block_diag(*own)])
    offset, outcome = (
        np.concatenate([getattr(part, name) for part in parts]) for name in ("logit", "outcome")
    )
    weight = np.clip(sigmoid(offset) / 0.1, 0.1, 1)
    steps, bends = (np.diff(np.eye(general.KNOTS), order, axis=0) for order in (1, 2))
    smooth = 10 * (steps.T @ steps + bends.T @ bends) + 0.1 * np.eye(general.KNOTS)
    penalty = block_diag(*[smooth] * len(knots), 2 * np.eye(3), 0.1 * np.eye(6 * len(runs)))
    fitted = logistic_fit(matrix, offset, outcome, weight, penalty)
    curves, rest = np.split(fitted, [general.KNOTS * len(knots)])
    for (name, x), y in zip(knots.items(), curves.reshape(len(knots), -1), strict=True):
        print(f'    "{name}": (({x[0]:.2f}, {x[-1]:.2f}), {tuple((y - y[0]).round(2).tolist())}),')
    print(f"CLASS_WEIGHTS = {tuple(rest[:3].round(2).tolist())}")


def usual_lift(runs: Sequence[Run]) -> None:
    """What these detectors need beyond the terms that are in place, so run this again once those change."""
    lifts = []
    for run in runs:
        outcome, counted = Matcher(run).outcomes(run.survivors.logit, HALF)
        rows = np.flatnonzero(counted & (run.survivors.logit > -3.5))
        logits = general_start(run.survivors, len(run.info.class_names)).logits(run.survivors, rows)
        identity = np.eye(len(general.USUAL_LIFT.x))
        hats = np.column_stack([np.interp(logits, general.USUAL_LIFT.x, hat) for hat in identity])
        lifts.append(logistic_fit(hats, logits, outcome[rows], np.ones(len(rows)), 0.3 * identity))
    print(f"USUAL_LIFT = Curve({general.USUAL_LIFT.x}, {tuple(np.mean(lifts, axis=0).round(2).tolist())})")


def logistic_fit(
    matrix: np.ndarray, offset: np.ndarray, outcome: np.ndarray, weight: np.ndarray, penalty: np.ndarray
) -> np.ndarray:
    fitted = np.zeros(len(penalty))
    for _ in range(15):
        score = sigmoid(offset + matrix @ fitted)
        curvature = (matrix.T * weight * score * (1 - score)) @ matrix + penalty
        fitted += np.linalg.solve(curvature, (weight * (outcome - score)) @ matrix - penalty @ fitted)
    return fitted


def general_sources(data: Path, work: Path) -> list[Run]:
    """Two detectors on which nothing is measured, and none of the `test` images."""
    folder = data / "detections/coco_yolo_world_s"
    world = read_results(folder / "detections.json", folder / "labels.json").run
    test = sdk.read_dataset(data / "detections/coco_world_n/test.json", find_images=False).image_names
    yolox = collected(data, work, "yolox-fit", "coco/fit.json", "yolox_nano", classes="coco")
    return [yolox, select_images(world, ~np.isin(world.image_names, test))]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--plot", type=Path, default=Path("docs/figures/answers.png"))
    parser.add_argument("--only", choices=("quality", "prompts", "honesty"))
    parser.add_argument("--general", action="store_true", help="fit the general terms instead")
    given = parser.parse_args()
    data, work = given.data, given.work
    if given.general:
        runs = general_sources(data, work)
        general_terms(runs)
        usual_lift(runs)
        return
    if given.only in (None, "quality"):
        coco = (collected(data, work, f"world-{x}", f"coco/{x}.json") for x in ("fit", "test"))
        quality("The stand-in on COCO, from images", *coco, given.plot)
        for name in ("coco_world_n", "voc_yolov3"):
            quality(name, *results(data, name))
        for name, dataset in (("home", "home"), ("kitti", "kitti/annotations.json")):
            run = collected(data, work, f"world-{name}", dataset, class_map=CLASS_MAPS[name])
            quality(f"The stand-in on {name}", *seeded_split(run))
    if given.only in (None, "prompts"):
        new_prompts(*results(data, "coco_owlvit"))
    if given.only in (None, "honesty"):
        header = ["", "Error, unweighted", "Error, as reported", "Interval covers", "0.7 holds", "0.8 holds"]
        rows = [honesty(name, *results(data, name)) for name in ("coco_world_n", "voc_yolov3")]
        print_table("The share of boxes above 0.3 that are right, and promises of precision", header, rows)


if __name__ == "__main__":
    main()
