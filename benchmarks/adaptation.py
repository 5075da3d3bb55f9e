"""The label-free regressors on unseen corruptions and unseen sources, and the drift alarm."""

import time
from importlib.resources import files
from pathlib import Path

import numpy as np
from common import arguments, calibrated, print_table
from threadpoolctl import threadpool_limits

from edgecal.runtime import Calibrator, Run
from edgecal.runtime.adaptation.drift import WINDOW, Summary, measure_drift
from edgecal.runtime.adaptation.monitor import FRAMES_PER_SAMPLE
from edgecal.runtime.adaptation.statistics import run_statistics
from edgecal.sdk import collect, derive_domains, export, fit, fit_regressor
from edgecal.sdk.demo.scenes import write_scenes
from edgecal.sdk.regressor.domains import FAMILIES
from edgecal.sdk.regressor.learning import Recipe
from edgecal.sdk.regressor.sets import image_sets
from edgecal.sdk.regressor.training import train
from edgecal.sdk.regressor.validation import (
    CONSTANT,
    GUARDED,
    LEFT_ALONE,
    ORACLE,
    UNGUARDED,
    Validation,
    try_on,
)

OTHER_SOURCES = {"home": "sofa=couch,table=dining table", "kitti": "pedestrian=person"}
STREAMS = 200
DEMO_SCENES = 130


def load_domains(data: Path, work: Path) -> dict[str, dict[str, Run]]:
    folder = work / "domains"
    for split in ("fit", "test"):
        if not (folder / split / "distance-0.3.npz").exists():
            derive_domains(calibrated(data, work), data / f"coco/{split}.json", folder / split, limit=500)
    for name, class_map in OTHER_SOURCES.items():
        if not (folder / f"other/{name}.npz").exists():
            collect(calibrated(data, work), data / name, folder / f"other/{name}.npz", class_map=class_map)
    return {
        part: {path.stem: Run.load(path) for path in sorted((folder / part).glob("*.npz"))}
        for part in ("fit", "test", "other")
    }


def regressors(runs: dict[str, dict[str, Run]], calibrator: Calibrator, feature_sets: list[str]) -> None:
    """Each row trains on COCO's `fit` images, with its own inner validation deciding whether it may act."""
    known, unseen, other = (image_sets(list(runs[part].values()), calibrator, 8) for part in runs)
    rows, helped = [], []
    for features in feature_sets:
        recipe = Recipe.of(calibrator.identity, calibrator, features, "krr")
        experiments = {
            "corruptions": [
                ([x for x in known if x.family != f], [x for x in unseen if x.family == f]) for f in FAMILIES
            ],
            "sources": [(known, other)],
            "images only": [(known, unseen)],
        }
        for held_out, splits in experiments.items():
            trials = []
            for training, testing in splits:
                learnt, info, _ = train(training, recipe)
                trials += try_on(learnt, info, testing, recipe.correct)
            found, column = Validation.of(trials, held_out), 1 if recipe.tables else 0
            maes = [f"{found.mae[way][column]:.3f}" for way in (LEFT_ALONE, CONSTANT, UNGUARDED)]
            errors = [f"{found.working_ece[way]:.2f}" for way in (LEFT_ALONE, UNGUARDED, GUARDED, ORACLE)]
            shares = [f"{found.abstained:.0%}", f"{found.harmed:.0%} of {found.domains}"]
            overall = " / ".join(f"{found.ece[way]:.2f}" for way in (LEFT_ALONE, UNGUARDED, ORACLE))
            rows.append([features, held_out, *maes, *errors, *shares, overall])
            for domain in dict.fromkeys(t.domain for t in trials if features == "rich" and recipe.tables):
                own = Validation.of([trial for trial in trials if trial.domain == domain], held_out)
                both = (f"{own.working_ece[way]:.2f}" for way in (LEFT_ALONE, GUARDED))
                helped.append([held_out, domain, *both, f"{1 - own.abstained:.0%}"])
    header = ["Features", "Unseen", "MAE alone", "constant", "regressor", "Working ECE alone", "regressor"]
    header += ["with guards", "oracle", "Abstained", "Harmed", "ECE alone / regressor / oracle"]
    print_table(
        f"On top of '{calibrator.method}'; MAE of the {'offset' if column else 'temperature'}", header, rows
    )
    if helped:
        print_table(
            "The default, by domain",
            ["Unseen", "Domain", "Working ECE alone", "with guards", "Acted"],
            helped,
        )


def alarms(runs: dict[str, dict[str, Run]], calibrator: Calibrator) -> None:
    """A stream is a window of clean `test` frames, then 200 of the domain's, as a detector samples them."""
    random, rows = np.random.default_rng(0), []
    clean = run_statistics(runs["test"]["clean"])[1]
    for name, run in (runs["test"] | runs["other"]).items():
        traits, firsts = run_statistics(run)[1], []
        for _ in range(STREAMS):
            order = random.permutation(len(clean))
            stream = (
                clean[order]
                if name == "clean"
                else np.vstack(
                    [clean[order[:WINDOW]], random.permutation(traits)[: 200 // FRAMES_PER_SAMPLE]]
                )
            )
            start = 0 if name == "clean" else WINDOW
            windows = (
                (end, stream[max(end - WINDOW, 0) : end]) for end in range(start + 10, len(stream) + 1, 10)
            )
            fired = (end for end, x in windows if measure_drift(Summary.of(x, x), calibrator.reference).alarm)
            firsts.append(next(fired, np.inf) - start)
        rows.append(
            [
                name,
                f"{np.isfinite(firsts).mean():.0%}",
                f"{np.median(firsts) * FRAMES_PER_SAMPLE:.0f}".replace("inf", "-"),
            ]
        )
    print_table(f"Drift alarms in {STREAMS} streams each", ["Domain", "Fired", "Median frames"], rows)


def papers_bootstrap(runs: dict[str, dict[str, Run]], work: Path) -> None:
    """`regressor fit` as the paper has it: 25 whole sets, kernel ridge and 1,000 resamples."""
    chosen = [*runs["fit"].values(), *runs["other"].values(), *runs["test"].values()][:25]
    start = time.perf_counter()
    found = fit_regressor(chosen, work / "regressor.onnx", features="best3", subsets=0).data["bootstrap"]
    rows = [[iou, *(f"{x[name][0]:.3f}" for name in ("mae", "rmse", "r2"))] for iou, x in found.items()]
    title = f"The paper's bootstrap, in {time.perf_counter() - start:.0f} s"
    print_table(title, ["IoU", "MAE", "RMSE", "R2"], rows)


def svr_time(_: Path, work: Path) -> None:
    """`regressor fit --model svr` on 21 runs of the demo's detector, with nine sets from each."""
    folder = work / "domains/demo"
    if not (folder / "clean.npz").exists():
        export(files("edgecal.sdk.demo") / "detector.onnx", work / "demo.onnx")
        derive_domains(
            work / "demo.onnx", write_scenes(work / "demo/labels.json", range(DEMO_SCENES)), folder
        )
    start = time.perf_counter()
    found = fit_regressor(sorted(folder.glob("*.npz")), work / "regressor.onnx", model="svr")
    print_table(
        "Support vectors", ["Sets", "Seconds"], [[found.image_sets, f"{time.perf_counter() - start:.1f}"]]
    )


def on_the_stand_in(data: Path, work: Path) -> None:
    domains = load_domains(data, work)
    papers_bootstrap(domains, work)
    with threadpool_limits(1):
        tables = fit(domains["fit"]["clean"]).calibrator
        alarms(domains, tables)
        regressors(domains, tables, ["best3", "rich"])
        regressors(domains, fit(domains["fit"]["clean"], method="temperature").calibrator, ["best3", "rich"])


PARTS = {"svr": svr_time, "stand-in": on_the_stand_in}

if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    for part in options.only:
        PARTS[part](options.data, options.work)
