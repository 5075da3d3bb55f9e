"""Frame in, detections out: edgecal beside Ultralytics' `predict` on the same weights and frames."""

import json
from pathlib import Path

import msgspec
import peers
from common import arguments, calibrated, print_machine, print_table
from contenders import Contender, Race

from edgecal import sdk
from edgecal.runtime import Calibrator

PEERS = {"onnx-int8": "ONNX Runtime INT8", "openvino": "OpenVINO", "openvino-int8": "OpenVINO INT8"}
OURS = {
    "FP32": {},
    "INT8": {"precision": "int8"},
    "OpenVINO FP32": {"target": "openvino"},
    "OpenVINO INT8": {"target": "openvino", "precision": "int8"},
}
REFERENCE = "Ultralytics ONNX Runtime"


def stand_in(data: Path, work: Path, name: str, everyone: bool) -> list[Contender]:
    found = [Contender(REFERENCE, data / f"models/{name}.onnx", False)]
    if everyone:
        source = peers.checkpoint(data, work / f"peers/{name}.pt", name)
        found.append(Contender("Ultralytics PyTorch", source, False))
        found += [
            Contender(f"Ultralytics {title}", peers.exported(data, source, kind), False)
            for kind, title in PEERS.items()
        ]
    settings = OURS if everyone else {"FP32": {}}
    return found + [
        Contender(f"edgecal {title}", calibrated(data, work, name, **x), True)
        for title, x in settings.items()
    ]


def random_weights(data: Path, work: Path, scale: str, size: int) -> list[Contender]:
    """Nothing can be fitted to random weights, so they carry the stand-in's tables."""
    source = peers.checkpoint(data, work / f"peers/random_{scale}.pt", design=f"yolov8{scale}-worldv2.yaml")
    onnx_file, ours = peers.exported(data, source, "onnx", size), work / f"random_{scale}-{size}.onnx"
    if not ours.exists():
        tables = Calibrator.load(calibrated(data, work).with_suffix(".calibrator.json"))
        sdk.export(onnx_file, ours, calibrator=msgspec.structs.replace(tables, identity=None))
    return [
        Contender(REFERENCE, onnx_file, False, size),
        Contender("Ultralytics PyTorch", source, False, size),
        Contender("Ultralytics OpenVINO", peers.exported(data, source, "openvino", size), False, size),
        Contender("edgecal FP32", ours, True),
    ]


def mean_ap(race: Race, contender: Contender, data: Path, work: Path) -> str:
    """On all `test` images, at threshold 0.001, from the very calls that were timed."""
    test = sdk.read_dataset(data / "coco/test.json")
    results = work / f"{contender.name} {contender.model.stem}.results.json"
    if not results.exists():
        rows = [
            {
                "image_id": image,
                "category_id": test.class_ids[int(c)],
                "bbox": [x, y, x2 - x, y2 - y],
                "score": score,
            }
            for image, (_, found) in zip(
                test.image_ids, race.run(contender.name, test.image_paths, 0.001), strict=True
            )
            for x, y, x2, y2, score, c in found.tolist()
            if c < len(test.class_ids)
        ]
        results.write_text(json.dumps(rows))
    figures = sdk.evaluate(detections=results, labels=data / "coco/test.json").data["figures"]
    return f"{figures['raw']['map']['value']:.2f}"


def report(title: str, contenders: list[Contender], options, frames: int, with_ap: bool) -> None:
    images = sdk.read_dataset(options.data / "coco/test.json").image_paths[:frames]
    with Race(contenders) as race:
        timings = [race.time(images, threshold) for threshold in (0.25, 0.001)]
        rows = [
            [
                x.name,
                *(
                    cell
                    for t in timings
                    for cell in (
                        f"{t[x.name][0]:.1f}",
                        f"{t[REFERENCE][0] / t[x.name][0]:.2f}x",
                        f"{t[x.name][1]:.1f}",
                    )
                ),
            ]
            + ([mean_ap(race, x, options.data, options.work)] if with_ap else [])
            for x in contenders
        ]
    header = ["", "ms at 0.25", "Speed", "Boxes", "ms at 0.001", "Speed", "Boxes", *["mAP"] * with_ap]
    print_table(f"{title}, {frames} frames", header, rows)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--cases", default="80,1203,s-640,s-1280,l-640,l-1280")
    parser.add_argument("--quick", action="store_true", help="only FP32 on ONNX Runtime")
    options = parser.parse_args()
    print_machine()
    for case in options.cases.split(","):
        if case.isdecimal():
            name = {"80": "world_n_coco80", "1203": "world_n_1203"}[case]
            contenders = stand_in(options.data, options.work, name, not options.quick)
            report(f"The stand-in, {case} classes, 640 x 640", contenders, options, 100, not options.quick)
        else:
            scale, size = case.split("-")
            contenders = random_weights(options.data, options.work, scale, int(size))
            report(f"Random weights, size {scale.upper()}, {size} x {size}", contenders, options, 5, False)
