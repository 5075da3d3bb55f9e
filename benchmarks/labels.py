"""How often the label check refuses good labels, and how often it catches each kind of wrong ones."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import arguments, print_table

from edgecal import sdk
from edgecal.runtime import Run
from edgecal.sdk.datasets.boxes import from_corners, to_corners
from edgecal.sdk.labelcheck import find_problem
from edgecal.sdk.labelcheck.options import CheckOptions
from edgecal.sdk.runs.joining import select_images
from edgecal.sdk.runs.results import read_results

SMALLEST, LARGEST = 25, 400
COLLECTED = {
    "COCO fit": ("coco/fit.json", None),
    "COCO test": ("coco/test.json", None),
    "home": ("home", "sofa=couch,table=dining table"),
    "KITTI": ("kitti/annotations.json", "pedestrian=person"),
}


def runs(data: Path, work: Path) -> Iterator[tuple[str, Run]]:
    for name, (labels, class_map) in COLLECTED.items():
        if not (path := work / f"labels-{name.replace(' ', '-').lower()}.run.npz").exists():
            sdk.collect(data / "models/world_n_coco80.onnx", data / labels, path, class_map=class_map)
        yield f"stand-in on {name}", Run.load(path)
    for results in sorted(data.glob("detections/*/*detections.json")):
        split = results.stem.removesuffix("detections").rstrip("_")
        labels = results.with_name(f"{split or 'labels'}.json")
        yield f"{results.parent.name} {split}".strip(), read_results(results, labels, features=()).run


def subsets(run: Run, count: int, seed: int) -> Iterator[Run]:
    """With sizes spread evenly in their logarithm, so that the small ones are well tried."""
    random, images = np.random.default_rng(seed), len(run.image_names)
    largest = min(LARGEST, images)
    for size in np.geomspace(SMALLEST, largest, count).round():
        yield select_images(run, random.permutation(images) < size)


def problem_of(run: Run) -> str | None:
    problem = find_problem(run, CheckOptions(), run.info.class_names)
    return problem and problem.message


def keep_boxes(run: Run, kept: np.ndarray) -> Run:
    columns = {name: getattr(run.labels, name)[kept] for name in ("image", "class_id", "xyxy", "crowd")}
    return replace(run, labels=replace(run.labels, **columns))


def written_as(box_format: str) -> Callable[[Run], Run]:
    def spoil(run: Run) -> Run:
        xyxy = to_corners(from_corners(run.labels.xyxy, box_format), "xywh")
        return replace(run, labels=replace(run.labels, xyxy=xyxy))

    return spoil


def one_off(run: Run) -> Run:
    listed = np.flatnonzero(run.labels.labelled)
    run = keep_boxes(run, np.isin(run.labels.class_id, listed[:-1]))
    shifted = listed[np.searchsorted(listed, run.labels.class_id) + 1].astype(np.int32)
    return replace(run, labels=replace(run.labels, class_id=shifted))


def seldom_boxed(run: Run) -> Run:
    """The commonest class keeps its boxes in one image in forty."""
    commonest = np.bincount(run.labels.class_id[~run.labels.crowd]).argmax()
    return keep_boxes(run, (run.labels.class_id != commonest) | (run.labels.image % 40 == 0))


def half_annotated(run: Run) -> Run:
    return keep_boxes(run, run.labels.image % 2 == 0)


def own_boxes(run: Run) -> Run:
    """As many of the best detections as there were objects, in whole pixels."""
    found = run.survivors
    rows = np.flatnonzero(run.labels.labelled[found.class_id])
    rows = rows[np.argsort(-found.logit[rows])[: np.count_nonzero(~run.labels.crowd)]]
    columns = {"image": found.image[rows], "class_id": found.class_id[rows], "xyxy": found.xyxy[rows].round()}
    return replace(run, labels=replace(run.labels, **columns, crowd=np.zeros(len(rows), bool)))


def other_images(run: Run) -> Run:
    image = (run.labels.image + 7) % len(run.image_names)
    return replace(run, labels=replace(run.labels, image=image))


# Each with words of the message that names it.
FAULTS = {
    "Corners": (written_as("xyxy"), "--box-format xyxy"),
    "Centres": (written_as("cxcywh"), "--box-format cxcywh"),
    "Ids one off": (one_off, "--class-offset -1"),
    "Seldom boxed": (seldom_boxed, "seldom or never boxed"),
    "Half annotated": (half_annotated, "--empty-images"),
    "Own boxes": (own_boxes, "own boxes"),
    "Other images": (other_images, "do not agree"),
}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--subsets", type=int, default=100, help="of good labels, for each set")
    parser.add_argument("--spoiled", type=int, default=10, help="subsets for each set and fault")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rows = []
    for name, run in runs(options.data, options.work):
        refusals = [problem_of(part) for part in (run, *subsets(run, options.subsets, options.seed))]
        for message in filter(None, refusals):
            print(f"{name}: {message}")
        stopped, named = Counter(), Counter()
        for part in subsets(run, options.spoiled, options.seed + 1):
            for fault, (spoil, words) in FAULTS.items():
                message = problem_of(spoil(part))
                stopped[fault] += message is not None
                named[fault] += words in (message or "")
        caught = [f"{stopped[f]}" if stopped[f] == named[f] else f"{stopped[f]} ({named[f]})" for f in FAULTS]
        rows.append([name, len(run.image_names), sum(map(bool, refusals)), *caught])
    title = (
        f"Refusals of good labels, in the whole set and {options.subsets} subsets. Then, "
        f"of {options.spoiled} "
        "subsets with each fault, those stopped (and those for which it was named, if fewer)"
    )
    print_table(title, ["Set", "Images", "Good labels refused", *FAULTS], rows)


if __name__ == "__main__":
    main()
