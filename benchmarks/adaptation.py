"""The label-free regressors on unseen corruptions and unseen sources, and the drift alarm."""

import time
from pathlib import Path

import numpy as np
from common import arguments, calibrated, print_table
from threadpoolctl import threadpool_limits

from edgecal.runtime import Calibrator, Run
from edgecal.runtime.adaptation.drift import WINDOW, Summary, measure_drift
from edgecal.runtime.adaptation.monitor import FRAMES_PER_LOOK
from edgecal.runtime.adaptation.statistics import run_statistics
from edgecal.sdk import collect, derive_domains, fit, fit_regressor
from edgecal.sdk.regressor.domains import FAMILIES
from edgecal.sdk.regressor.learning import summarise, try_on
from edgecal.sdk.regressor.sets import image_sets
from edgecal.sdk.regressor.training import make_recipe, train

OTHER_SOURCES = {"home": "sofa=couch,table=dining table", "kitti": "pedestrian=person"}
STREAMS = 200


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
        recipe = make_recipe(runs["fit"]["clean"], calibrator, features, "krr")[0]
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
            found, column = summarise(trials), 1 if recipe.tables else 0
            maes = [f"{found['mae'][name][column]:.3f}" for name in ("left alone", "constant", "regressor")]
            errors = [
                f"{found['working_ece'][x]:.2f}" for x in ("left alone", "regressor", "with guards", "oracle")
            ]
            shares = [f"{found['abstained']:.0%}", f"{found['harmed']:.0%} of {found['domains']}"]
            overall = " / ".join(f"{found['ece'][x]:.2f}" for x in ("left alone", "regressor", "oracle"))
            rows.append([features, held_out, *maes, *errors, *shares, overall])
            for domain in dict.fromkeys(t.domain for t in trials if features == "rich" and recipe.tables):
                own = summarise([trial for trial in trials if trial.domain == domain])
                both = (f"{own['working_ece'][name]:.2f}" for name in ("left alone", "with guards"))
                helped.append([held_out, domain, *both, f"{1 - own['abstained']:.0%}"])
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
                else np.vstack([clean[order[:WINDOW]], random.permutation(traits)[: 200 // FRAMES_PER_LOOK]])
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
                f"{np.median(firsts) * FRAMES_PER_LOOK:.0f}".replace("inf", "-"),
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


if __name__ == "__main__":
    options = arguments(__doc__).parse_args()
    domains = load_domains(options.data, options.work)
    papers_bootstrap(domains, options.work)
    with threadpool_limits(1):
        tables = fit(domains["fit"]["clean"]).calibrator
        alarms(domains, tables)
        regressors(domains, tables, ["best3", "rich"])
        regressors(domains, fit(domains["fit"]["clean"], method="temperature").calibrator, ["best3", "rich"])
