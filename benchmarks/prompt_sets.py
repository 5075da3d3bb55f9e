"""Calibration across lists of prompts: the temperature paper on OWL-ViT, and carrying a calibrator over.

No prompt changes another's score on OWL-ViT, so one run with COCO's 80 names gives every shorter list.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
from common import arguments, print_table
from methods import HALF, split
from threadpoolctl import threadpool_limits

from edgecal import sdk
from edgecal.runtime import Run
from edgecal.runtime.calibration.tables import Tables, sigmoid
from edgecal.sdk.methods import fitter
from edgecal.sdk.methods.samples import Samples
from edgecal.sdk.methods.score_move import select_rows
from edgecal.sdk.regressor.learning import Learnt, Recipe
from edgecal.sdk.regressor.models import paper_bootstrap
from edgecal.sdk.regressor.options import DEFAULT_BOOTSTRAP, PAPER_FEATURE_SETS
from edgecal.sdk.regressor.sets import ImageSet, image_sets
from edgecal.sdk.regressor.validation import CONSTANT, LEFT_ALONE, ORACLE, UNGUARDED, Validation, try_on
from edgecal.sdk.runs.results import with_features
from edgecal.sdk.scoring.matching import Matcher
from edgecal.sdk.scoring.metrics import WORKING_SCORE, ece
from edgecal.sdk.scoring.validation import calibrated_scores

OWL_VIT = "google/owlvit-base-patch32"
# Each source's labels, and how to collect it. A frame takes about a second.
SOURCES = {
    "coco-fit": ("coco/fit.json", {}),
    "coco-test": ("coco/test.json", {}),
    "home": ("home", {"class_map": "sofa=couch,table=dining table", "limit": 50}),
    "kitti": ("kitti/annotations.json", {"class_map": "pedestrian=person", "limit": 40}),
}
# By place among COCO's names.
PROMPT_SETS = {
    "all": range(80),
    "person": range(1),
    "vehicles": range(1, 9),
    "street": range(9, 14),
    "animals": range(14, 24),
    "accessories": range(24, 29),
    "sports": range(29, 39),
    "kitchen": range(39, 46),
    "food": range(46, 56),
    "furniture": range(56, 62),
    "appliances": range(62, 73),
    "indoor": range(73, 80),
}
WAYS = (LEFT_ALONE, CONSTANT, UNGUARDED, ORACLE)


def owl_run(data: Path, work: Path, source: str) -> Run:
    model, path, (labels, options) = work / "owl.onnx", work / f"runs/owl-{source}.npz", SOURCES[source]
    if path.exists():
        return Run.load(path)
    if not model.exists():
        sdk.export(OWL_VIT, model, classes="coco")
    return sdk.collect(model, data / labels, path, **options)


def with_prompts(run: Run, prompts: Sequence[int], name: str) -> Run:
    """Candidates carry no class in a run, so the logits' distribution is that of the boxes after NMS."""
    found = select_rows(run.survivors, np.isin(run.survivors.class_id, prompts))
    counts = np.bincount(found.image, minlength=len(run.image_names))
    info = msgspec.structs.replace(run.info, source=name)
    return replace(run, info=info, survivors=found, logits=found.logit, logit_counts=counts)


def held_out(sets: list[ImageSet], recipe: Recipe, group: Callable[[ImageSet], str]) -> Validation:
    trials = []
    for unseen in sorted(set(map(group, sets))):
        learnt = Learnt([one for one in sets if group(one) != unseen], recipe)
        trials += try_on(learnt, learnt.info, [one for one in sets if group(one) == unseen], recipe.correct)
    return Validation.of(trials, "")


def temperatures(data: Path, work: Path) -> None:
    runs = []
    for source in SOURCES:
        run = owl_run(data, work, source)
        lists = PROMPT_SETS if source.startswith("coco") else {"own": np.flatnonzero(run.labels.labelled)}
        runs += [with_prompts(run, prompts, f"{source}/{name}") for name, prompts in lists.items()]
    sets = image_sets(runs, None, subsets=0)
    print_table(
        "Best temperatures", ["Set", "IoU 0.5", "IoU 0.75"], [[one.source, *one.best] for one in sets]
    )
    groupings = {
        "prompt set": lambda one: one.source.partition("/")[2],
        "source": lambda one: one.source.partition("/")[0].partition("-")[0],
    }
    bootstraps, unseen = [], []
    for features in PAPER_FEATURE_SETS:
        recipe = Recipe(features, "krr", runs[0].info.identity)
        x = np.array([one.features for one in sets])[:, Learnt(sets, recipe).columns]
        found = paper_bootstrap("krr", x, np.array([one.best[0] for one in sets]), DEFAULT_BOOTSTRAP)
        bootstraps.append([features, *("{:.3f} [{:.3f}, {:.3f}]".format(*own) for own in found.values())])
        for name, group in groupings.items():
            result = held_out(sets, recipe, group)
            cells = [", ".join(f"{result.mae[way][0]:.3f}" for way in WAYS[:-1])]
            cells += [
                ", ".join(f"{own[way]:.2f}" for way in WAYS) for own in (result.ece, result.working_ece)
            ]
            unseen.append([features, name, *cells])
    print_table(f"The paper's bootstrap on {len(sets)} sets", ["Features", "MAE", "RMSE", "R2"], bootstraps)
    print_table(f"Unseen, as {', '.join(WAYS)}", ["Features", "Unseen", "MAE", "ECE", "Working ECE"], unseen)


def fewer_prompts(data: Path, _: Path) -> None:
    """Fitted with 80 prompts, then used with every eighth of them in turn."""
    fit, test = split(data, "coco_owlvit")
    fitted, found = fitter("splines")(Samples.of(Matcher(fit), HALF)), test.survivors
    outcome, counted = Matcher(test).outcomes(found.logit, HALF)

    def row(title: str, tables: Tables, lists: int) -> list[str]:
        scores = sigmoid(found.logit)
        for rows in (found.class_id % lists == index for index in range(lists)):
            columns = (found.image, found.class_id, found.xyxy, found.logit)
            own = with_features(*(column[rows] for column in columns), test.image_sizes)
            scores[rows] = calibrated_scores(tables, own)
        working = counted & (scores > WORKING_SCORE)
        brier = ((scores - outcome)[counted] ** 2).mean()
        return [title, f"{100 * ece(scores[working], outcome[working]):.2f}", f"{100 * brier:.3f}"]

    rows = [
        row("80 prompts", fitted.tables, 1),
        row("10 prompts, the same tables", fitted.tables, 8),
        row("10 prompts, the portable tables", fitted.portable_tables, 8),
    ]
    print_table("OWL-ViT with fewer prompts", ["", "Working ECE", "Brier"], rows)


PARTS = {"temperatures": temperatures, "fewer": fewer_prompts}

if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    with threadpool_limits(1):
        for part in options.only:
            PARTS[part](options.data, options.work)
