"""Frame in, detections out: edgecal beside Ultralytics and transformers, on the same weights and frames."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import peers
from common import arguments, calibrated, print_machine, print_table
from contenders import Contender, Edgecal, Race, Transformers, Ultralytics, openvino_default_precision
from interfaces import EDGECAL

from edgecal import sdk
from edgecal.runtime import Calibrator

OWL_VIT = "google/owlvit-base-patch32"
ONNX_RUNTIME, PYTORCH, OPENVINO = (f"Ultralytics {x} FP32" for x in ("ONNX Runtime", "PyTorch", "OpenVINO"))
OPENVINO_INT8 = "Ultralytics OpenVINO INT8"
DEFAULT = ("cpu", "fp32")
FP32 = [DEFAULT, ("openvino", "fp32")]
FASTER = [("openvino", "fp16"), ("openvino", "int8")]
# Ranges decide no speed, so the peer's INT8 of random weights is spared the usual 300 images.
RANDOM_RANGE_IMAGES = 8
START_UP_ROUNDS = 3
FIRST_RESULT = {
    "Ultralytics": "from ultralytics import YOLO; YOLO(model, task='detect').predict(cv2.imread(image))",
    "edgecal": "from edgecal.runtime import Detector; Detector(model)(cv2.imread(image))",
}
PEAK = (
    "import re, time; print(time.time(), re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])"
)


@dataclass(frozen=True)
class Bench:
    data: Path
    work: Path
    prepare_only: bool

    def images(self, count: int) -> Sequence[Path]:
        return sdk.read_dataset(self.data / "coco/test.json").image_paths[:count]

    def ours(self, source: Path | str, target: str, precision: str, **options) -> Edgecal:
        """An export, made once."""
        path = self.work / f"speed/{Path(source).stem}-{target}-{precision}.onnx"
        if not path.exists():
            images = self.data / "coco/fit.json"
            sdk.export(source, path, target=target, precision=precision, images=images, **options)
        return Edgecal(f"edgecal {target} {precision.upper()}", path)

    def random_checkpoint(self, scale: str) -> Path:
        path = self.work / f"peers/random_{scale}.pt"
        return peers.checkpoint(self.data, path, design=f"yolov8{scale}-worldv2.yaml")

    def ultralytics(self, source: Path, size: int, int8_images: int | None) -> list[Contender]:
        """Every FP32 runtime, and with `int8_images` the lower precisions too."""
        for_openvino = peers.exported(self.data, source, "openvino", size)
        found = [
            Ultralytics(ONNX_RUNTIME, peers.exported(self.data, source, "onnx", size), size),
            Ultralytics(PYTORCH, source, size),
            Ultralytics(OPENVINO, for_openvino, size, pin_fp32=True),
        ]
        if int8_images and (precision := openvino_default_precision()) != "f32":
            found.append(Ultralytics(f"Ultralytics OpenVINO, {precision} by default", for_openvino, size))
        if int8_images:
            quantised = peers.exported(self.data, source, "openvino-int8", size, int8_images)
            found.append(Ultralytics(OPENVINO_INT8, quantised, size))
        return found

    def report(
        self,
        title: str,
        contenders: Sequence[Contender],
        frames: int,
        baselines: dict[str, Sequence[str]],
        thresholds: Sequence[float] = (0.25,),
        with_map: bool = False,
    ) -> None:
        """Each of `baselines` is a column of speed-ups over the fastest of the contenders that it names."""
        with Race(contenders if with_map or not self.prepare_only else []) as race:
            maps = {x.name: [self.mean_ap(race, x)] if with_map else [] for x in contenders}
            for threshold in () if self.prepare_only else thresholds:
                timings = race.time(self.images(frames), threshold)
                to_beat = [min(timings[x].milliseconds for x in names) for names in baselines.values()]
                rows = [
                    [name, f"{ms:.1f}", *(f"{x / ms:.2f}x" for x in to_beat), f"{boxes:.1f}", *maps[name]]
                    for name, (ms, boxes) in timings.items()
                ]
                header = ["", "ms", *baselines, "Boxes", *(["mAP"] if with_map else [])]
                print_table(f"{title}, {frames} frames, threshold {threshold}", header, rows)

    def mean_ap(self, race: Race, contender: Contender) -> str:
        """On all `test` images, at threshold 0.001, from the very calls that are timed."""
        labels = self.data / "coco/test.json"
        if isinstance(contender, Transformers):
            # Its own post-processing has no NMS. These are its scores and boxes after the same NMS as ours.
            results = self.data / "detections/coco_owlvit/test_detections.json"
        else:
            results = self.work / f"speed/{contender.name} {contender.model.stem}.results.json"
            if not results.exists() or results.stat().st_mtime < contender.model.stat().st_mtime:
                results.write_text(json.dumps(coco_results(race, contender, labels)))
        return f"{sdk.evaluate(detections=results, labels=labels).data['figures']['raw']['map']['value']:.2f}"


def coco_results(race: Race, contender: Contender, labels: Path) -> list[dict]:
    test = sdk.read_dataset(labels)
    found = race.run(contender.name, test.image_paths, 0.001)
    return [
        {"image_id": image, "category_id": test.class_ids[int(c)], "bbox": [x, y, x2 - x, y2 - y], "score": p}
        for image, (_, rows) in zip(test.image_ids, found, strict=True)
        for x, y, x2, y2, p, c in rows.tolist()
        if c < len(test.class_ids)
    ]


def stand_in(bench: Bench) -> None:
    source, fp32 = bench.data / "models/world_n_coco80.onnx", calibrated(bench.data, bench.work)
    int8 = [
        Edgecal(f"edgecal {x} INT8", calibrated(bench.data, bench.work, target=x, precision="int8"))
        for x in ("cpu", "openvino")
    ]
    contenders = [
        *bench.ultralytics(peers.checkpoint(bench.data, bench.work / "peers/world_n_coco80.pt"), 640, 300),
        Edgecal("edgecal cpu FP32", fp32),
        *(
            bench.ours(source, "openvino", x, calibrator=fp32.with_suffix(".calibrator.json"))
            for x in ("fp32", "fp16")
        ),
        *int8,
    ]
    baselines = {"Against ONNX Runtime": [ONNX_RUNTIME], "Against their INT8": [OPENVINO_INT8]}
    bench.report("The stand-in, 80 classes", contenders, 100, baselines, with_map=True)


def large_vocabulary(bench: Bench) -> None:
    contenders = [
        Ultralytics(ONNX_RUNTIME, bench.data / "models/world_n_1203.onnx"),
        Edgecal("edgecal cpu FP32", calibrated(bench.data, bench.work, "world_n_1203")),
    ]
    baselines = {"Against ONNX Runtime": [ONNX_RUNTIME]}
    bench.report("The stand-in, 1,203 classes", contenders, 100, baselines, (0.25, 0.001))


def random_export(bench: Bench, scale: str, size: int, target: str, precision: str) -> Edgecal:
    """Nothing can be fitted to random weights, so they carry the stand-in's tables."""
    source = peers.exported(bench.data, bench.random_checkpoint(scale), "onnx", size)
    # Random weights magnify any rounding, so like the peer's, this INT8 takes every layer regardless.
    options = {"int8_tolerance": np.inf} if precision == "int8" else {}
    return bench.ours(source, target, precision, calibrator=unbound_tables(bench), **options)


def unbound_tables(bench: Bench) -> Path:
    tables = Calibrator.load(calibrated(bench.data, bench.work).with_suffix(".calibrator.json"))
    msgspec.structs.replace(tables, identity=None).save(bench.work / "speed/unbound.json")
    return bench.work / "speed/unbound.json"


def random_weights(bench: Bench, scale: str, size: int) -> None:
    everyone = size == 640
    contenders = [
        *bench.ultralytics(bench.random_checkpoint(scale), size, RANDOM_RANGE_IMAGES if everyone else None),
        *(random_export(bench, scale, size, *x) for x in (FP32 + FASTER if everyone else FP32)),
    ]
    baselines = {"Against their fastest FP32": [ONNX_RUNTIME, PYTORCH, OPENVINO]}
    if everyone:
        baselines["Against their INT8"] = [OPENVINO_INT8]
    title = f"Random weights, size {scale.upper()}, {size} x {size}"
    bench.report(title, contenders, 30 if everyone else 5, baselines)


def owl_vit(bench: Bench) -> None:
    names = sdk.read_dataset(bench.data / "coco/test.json").class_names
    peer = Transformers("transformers FP32", OWL_VIT, [f"a photo of a {name}" for name in names])
    ours = [bench.ours(OWL_VIT, *x, classes=list(names)) for x in (DEFAULT, *FASTER)]
    bench.report("OWL-ViT, 80 classes", [peer, *ours], 30, {"Speed": [peer.name]}, with_map=True)


def start_up(bench: Bench) -> None:
    def once(name: str, model: Path, cache: str) -> tuple[float, float]:
        program = f"import cv2; model, image = {str(model)!r}, {image!r}; {FIRST_RESULT[name]}; {PEAK}"
        start, environment = time.time(), os.environ | {"EDGECAL_CACHE": cache}
        done, kib = subprocess.check_output([sys.executable, "-c", program], env=environment).split()[-2:]
        return float(done) - start, int(kib) / 1024

    image, rows = str(bench.images(1)[0]), []
    models = {"The stand-in": (bench.data / "models/world_n_coco80.onnx", calibrated(bench.data, bench.work))}
    for scale in "sl":
        source = peers.exported(bench.data, bench.random_checkpoint(scale), "onnx")
        models[f"{scale.upper()}, random weights"] = (
            source,
            random_export(bench, scale, 640, *DEFAULT).model,
        )
    for title, (source, model) in () if bench.prepare_only else models.items():
        rounds = []
        for _ in range(START_UP_ROUNDS):
            with tempfile.TemporaryDirectory() as cache:
                starts = [("Ultralytics", source), ("edgecal", model), ("edgecal", model)]
                rounds.append([once(name, file, cache) for name, file in starts])
        theirs, first, later = np.median(rounds, axis=0)
        rows.append([title, *(f"{s:.2f} s, {mib:.0f} MiB" for s, mib in (theirs, first, later))])
        rows[-1].append("1/{:.1f}, 1/{:.1f}".format(*theirs / later))
    header = ["", "Ultralytics", "edgecal, first start", "edgecal, later starts", "Later starts' share"]
    print_table("Process start to first result, and peak memory", header, rows)


def int8_export(bench: Bench) -> None:
    """With the default tolerance. Random weights miss it at first, so L has every layer tried."""
    large = peers.exported(bench.data, bench.random_checkpoint("l"), "onnx")
    jobs = {
        "The stand-in, cpu": (bench.data / "models/world_n_coco80.onnx", "cpu"),
        "L, random weights, openvino": (large, "openvino"),
    }
    rows = []
    for title, (source, target) in () if bench.prepare_only else jobs.items():
        command = [*EDGECAL, "export", source, "-o", bench.work / "speed/timed.onnx"]
        command += ["--target", target, "--precision", "int8", "--images", bench.data / "coco/fit.json"]
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"The INT8 export of {source} failed.")
        rows.append([title, f"{time.perf_counter() - start:.0f}", f"{usage.ru_maxrss * 1024 / 1e9:.2f}"])
    print_table("INT8 export", ["", "Seconds", "Peak memory, GB"], rows)


PARTS = {
    "int8-export": int8_export,
    "80": stand_in,
    "1203": large_vocabulary,
    **{f"{x}-{size}": partial(random_weights, scale=x, size=size) for size in (640, 1280) for x in "sml"},
    "owl-vit": owl_vit,
    "start-up": start_up,
}

if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; all by default")
    parser.add_argument("--prepare", action="store_true", help="make the exports and mAP, and time nothing")
    options = parser.parse_intermixed_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"There is no part {', '.join(unknown)}.")
    (options.work / "speed").mkdir(parents=True, exist_ok=True)
    print_machine()
    for part in options.parts or PARTS:
        PARTS[part](Bench(options.data, options.work, options.prepare))
