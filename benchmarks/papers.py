"""The box-size paper's Tables 1 and 4, and where the gain in AP comes from. Figures are on `test`."""

from pathlib import Path

import numpy as np
from common import arguments, calibrated, print_table
from methods import HALF, SETS, split

from edgecal import sdk
from edgecal.runtime import Run
from edgecal.runtime.calibration.tables import sigmoid
from edgecal.sdk.commands.augmentation import merge_scales
from edgecal.sdk.methods import RAW, fitter
from edgecal.sdk.methods.box_size import Group
from edgecal.sdk.methods.samples import Samples
from edgecal.sdk.scoring.comparison import Comparison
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


def table_one(data: Path) -> None:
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


def runs(data: Path, work: Path, **options: object) -> list[Run]:
    paths = {
        part: work / f"runs/{part}-{'-'.join(map(str, options.values()))}.npz" for part in ("fit", "test")
    }
    source = data / "models/world_n_coco80.onnx"
    return [
        Run.load(x) if x.exists() else sdk.collect(source, data / f"coco/{part}.json", x, **options)
        for part, x in paths.items()
    ]


def table_four(data: Path, work: Path) -> None:
    scales = [runs(data, work, input_size=(size, size)) for size in SIZES]
    budget, columns = scales[0][0].info.identity.budget, []

    def merged(scores: list[list[np.ndarray]]) -> list[Run]:
        return [
            merge_scales([pair[i] for pair in scales], [own[i] for own in scores], budget) for i in (0, 1)
        ]

    def rescored(pair: list[Run], method: str) -> list[np.ndarray]:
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
    """The NMS threshold is tuned on `fit`, for AP50."""
    by_iou = {iou: runs(data, work, nms_iou=iou) for iou in (0.4, 0.5, 0.6)} | {
        0.7: runs(data, work, input_size=(640, 640))
    }
    (fit, test), best = by_iou[0.7], max(by_iou, key=lambda iou: ap(by_iou[iou][0])[1])
    calibrator = sdk.fit(fit).calibrator
    tables = {"Size splines": sdk.fit(fit, method="size-splines").calibrator.tables}
    tables |= {
        "+ what a results file holds": calibrator.results_tables,
        "+ suppressed boxes: the default": calibrator.tables,
    }
    scores = {RAW: sigmoid(test.survivors.logit)} | {
        name: calibrated_scores(x, test.survivors) for name, x in tables.items() if x
    }
    found = Comparison(Matcher(test), HALF, scores, "")
    rows = [[name, found.text(name, "ap50", RAW), found.text(name, "map", RAW)] for name in list(scores)[1:]]
    rows.append(
        [
            f"NMS at IoU {best} alone, not calibrated",
            *(f"{x:+.2f}" for x in (ap(by_iou[best][1]) - ap(test))[::-1]),
        ]
    )
    print_table(f"Gain over raw ({cell(ap(test))}), from images", ["", "AP50", "mAP"], rows)


def precisions(data: Path, work: Path) -> None:
    rows = []
    for target, precision in [
        ("cpu", "fp32"),
        *((t, p) for t in ("cpu", "tensorrt") for p in ("fp16", "int8")),
        ("openvino", "int8"),
    ]:
        options = {
            key: x for key, x in (("target", target), ("precision", precision)) if x not in ("cpu", "fp32")
        }
        model = calibrated(data, work, **options)
        path = model.with_suffix(".test.npz")
        run = Run.load(path) if path.exists() else sdk.collect(model, data / "coco/test.json", path)
        figures = sdk.evaluate(run, calibrator=model.with_suffix(".calibrator.json")).data["figures"]
        values = [
            figures[stage][metric]["value"] for metric in ("working_ece", "ap50", "map") for stage in figures
        ]
        rows.append(
            [target + " (simulated)" * (target == "tensorrt"), precision, *(f"{x:.2f}" for x in values)]
        )
    header = [
        "Target",
        "Precision",
        "Working ECE raw",
        "calibrated",
        "AP50 raw",
        "calibrated",
        "mAP raw",
        "calibrated",
    ]
    print_table("The stand-in at each precision", header, rows)


if __name__ == "__main__":
    options = arguments(__doc__).parse_args()
    table_one(options.data)
    for benchmark in (sources_of_gain, precisions, table_four):
        benchmark(options.data, options.work)
