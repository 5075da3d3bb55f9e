"""The box-size paper's Tables 1 and 4, and where the gain in AP comes from. Figures are on `test`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from common import arguments, print_table
from methods import HALF, split, stand_in_runs

from edgecal.runtime import Run
from edgecal.runtime.calibration.tables import sigmoid
from edgecal.sdk.commands.augmentation import merge_scales
from edgecal.sdk.methods import fitter
from edgecal.sdk.methods.box_size import Group
from edgecal.sdk.methods.samples import Samples
from edgecal.sdk.scoring.matching import Matcher
from edgecal.sdk.scoring.metrics import measure
from edgecal.sdk.scoring.ranking import by_class
from edgecal.sdk.scoring.validation import calibrated_scores

STEPS = (
    "Histogram binning",
    "+ linear interpolation",
    "+ added bounds",
    "+ adaptive bins",
    "+ weighted supports",
)
SETS = ("coco_world_n", "voc_yolov3")
SIZE_BINS, SCORE_BINS = 3, 7
SIZES = (320, 480, 640, 800, 960)


def ablated(group: Group, scores: np.ndarray, step: int) -> np.ndarray:
    if step == len(STEPS) - 1:
        return np.interp(scores, *group.supports(SCORE_BINS))
    inner = np.arange(1, SCORE_BINS) / SCORE_BINS
    edges = np.r_[0, np.quantile(group.score, inner) if step >= 3 else inner, 1]
    member = np.digitize(group.score, edges[1:-1])
    counts, centres = np.bincount(member, minlength=SCORE_BINS), (edges[1:] + edges[:-1]) / 2
    shares = np.where(counts, np.bincount(member, group.outcome, SCORE_BINS) / np.maximum(counts, 1), centres)
    if step == 0:
        return shares[np.digitize(scores, edges[1:-1])]
    x, y = centres[counts > 0], shares[counts > 0]
    return np.interp(scores, *((np.r_[0, x, 1], np.r_[0, y, 1]) if step >= 2 else (x, y)))


def ap(run: Run, scores: np.ndarray | None = None) -> np.ndarray:
    found = measure(
        Matcher(run),
        sigmoid(run.survivors.logit) if scores is None else scores,
        HALF,
        np.ones((1, len(run.image_names))),
    )
    return 100 * np.array([found["map"][0], found["ap50"][0]])


def cell(figures: np.ndarray) -> str:
    return "{:.2f} / {:.2f}".format(*figures)


def table_one(data: Path, _: Path) -> None:
    columns = []
    for fit, test in (split(data, name) for name in SETS):
        samples, found = Samples.of(Matcher(fit), HALF), test.survivors
        raw = sigmoid(found.logit)
        scores = np.tile(raw, (len(STEPS), 1))
        for class_id, rows in by_class(samples.class_id, -samples.logit):
            own = samples[rows]
            # Rising edges, so each bin overwrites the boxes at and above its own.
            for edge, _, group in Group(own.score, own.outcome, own.size).by_size(SIZE_BINS):
                unseen = (found.class_id == class_id) & (found.size >= edge)
                scores[:, unseen] = [ablated(group, raw[unseen], step) for step in range(len(STEPS))]
        columns.append([cell(ap(test, x)) for x in (raw, *scores)])
    print_table("Table 1, mAP / AP50", ["", *SETS], list(zip(("Raw", *STEPS), *columns, strict=True)))


def table_four(data: Path, work: Path) -> None:
    scales = [stand_in_runs(data, work, input_size=(size, size)) for size in SIZES]
    budget, columns = scales[0][0].info.identity.budget, []

    def merged(scores: list[list[np.ndarray]]) -> list[Run]:
        return [
            merge_scales([pair[i] for pair in scales], [own[i] for own in scores], budget) for i in (0, 1)
        ]

    def rescored(pair: Sequence[Run], method: str) -> list[np.ndarray]:
        tables = fitter(method)(Samples.of(Matcher(pair[0]), HALF)).tables
        return [calibrated_scores(tables, run.survivors) for run in pair]

    plain = merged([[sigmoid(run.survivors.logit) for run in pair] for pair in scales])
    columns.append([*(cell(ap(pair[1])) for pair in scales), cell(ap(plain[1])), "", ""])
    for method in ("box-size", "splines"):
        each = [rescored(pair, method) for pair in scales]
        column = [ap(pair[1], own[1]) for pair, own in zip(scales, each, strict=True)]
        first = merged(each)
        column += [
            ap(plain[1], rescored(plain, method)[1]),
            ap(first[1]),
            ap(first[1], rescored(first, method)[1]),
        ]
        columns.append(list(map(cell, column)))
    titles = [
        *(f"{size / 640:g}x" for size in SIZES),
        "Merged, then calibrated",
        "Calibrated, then merged",
        "... and calibrated again",
    ]
    print_table(
        "Table 4 on the stand-in, mAP / AP50",
        ["", "Raw", "box-size", "splines"],
        list(zip(titles, *columns, strict=True)),
    )


def sources_of_gain(data: Path, work: Path) -> None:
    fit, test = stand_in_runs(data, work)
    samples = Samples.of(Matcher(fit), HALF)
    fitted = fitter("splines")(samples)
    tables = {
        "Size splines": fitter("size-splines")(samples).tables,
        "With context from the box's own class": fitted.portable_tables,
        "With the context that a results file holds": fitted.results_tables,
        "With all context: the default": fitted.tables,
    }
    rows = [
        [name, cell(ap(test, calibrated_scores(x, test.survivors)) - ap(test))] for name, x in tables.items()
    ]
    print_table(f"Gain over raw ({cell(ap(test))}), from images", ["", "mAP / AP50"], rows)


def tuned_nms(data: Path, work: Path) -> None:
    """What a stricter NMS gains without any calibration. Its threshold is tuned on `fit`, for AP50."""
    by_iou = {iou: stand_in_runs(data, work, nms_iou=iou) for iou in (0.4, 0.5, 0.6)}
    best = max(by_iou, key=lambda iou: ap(by_iou[iou][0])[1])
    gain = ap(by_iou[best][1]) - ap(stand_in_runs(data, work)[1])
    print_table("Gain over raw, from images", ["", "mAP / AP50"], [[f"NMS at IoU {best}", cell(gain)]])


PARTS = {"table-1": table_one, "gain": sources_of_gain, "nms": tuned_nms, "table-4": table_four}

if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    for part in options.only:
        PARTS[part](options.data, options.work)
