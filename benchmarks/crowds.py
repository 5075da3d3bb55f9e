"""Crowds: who is found among 200 people, and how often an ordinary frame pays for that. It times nothing."""

import json
from pathlib import Path

import cv2
import numpy as np
from common import arguments, calibrated, print_table

from edgecal import sdk
from edgecal.runtime import Detector
from edgecal.runtime.backends import open_backend

ACROSS, DOWN, SIDE = 20, 10, 1280


class Counting:
    def __init__(self, model: Path) -> None:
        self.backend, self.runs = open_backend(model), 0

    def __getattr__(self, name: str) -> object:
        return getattr(self.backend, name)

    def run(self, image: np.ndarray) -> object:
        self.runs += 1
        return self.backend.run(image)


def crowd(data: Path) -> np.ndarray:
    """Tiled with the largest standing people of the test images."""
    labels = json.loads((data / "coco/test.json").read_text())
    files = {image["id"]: data / "coco/images" / image["file_name"] for image in labels["images"]}
    people = [
        x for x in labels["annotations"] if x["category_id"] == 1 and 2.2 < x["bbox"][3] / x["bbox"][2] < 3
    ]
    tiles = []
    for person in sorted(people, key=lambda x: -x["area"])[:10]:
        left, top, width, height = map(int, person["bbox"])
        cut = cv2.imread(str(files[person["image_id"]]))[top : top + height, left : left + width]
        small = cv2.resize(cut, (SIDE // ACROSS - 16, SIDE // DOWN - 16), interpolation=cv2.INTER_AREA)
        tiles.append(np.pad(small, [(8, 8), (8, 8), (0, 0)], constant_values=160))
    return np.tile(np.vstack(tiles), (1, ACROSS, 1))


def main() -> None:
    options = arguments(__doc__).parse_args()
    source, frame, rows = options.data / "models/world_n_coco80.onnx", crowd(options.data), []
    for name, choices in (
        ("cpu, with 3,840 candidates", {"candidates": 3840}),
        ("cpu", {}),
        ("tensorrt", {"target": "tensorrt"}),
        ("tensorrt, frozen", {"target": "tensorrt", "frozen": True}),
    ):
        sdk.export(source, options.work / "crowd.onnx", input_size=(SIDE, SIDE), **choices)
        backend = Counting(options.work / "crowd.onnx")
        found = Detector(backend)(frame, classes=["person"])
        rows.append([name, len(found), f"{found.confidence.min():.2f}", backend.runs, found.truncated])
    print_table("200 people", ["Target", "Boxes", "Lowest score", "Runs", "`truncated`"], rows)

    calibrator = calibrated(options.data, options.work).with_suffix(".calibrator.json")
    sdk.export(source, options.work / "ordinary.onnx", target="tensorrt", calibrator=calibrator)
    backend, frames, again, cut = Counting(options.work / "ordinary.onnx"), 0, 0, 0
    detector = Detector(backend)
    for image in json.loads((options.data / "coco/test.json").read_text())["images"]:
        backend.runs = 0
        cut += detector(options.data / "coco/images" / image["file_name"]).truncated
        frames, again = frames + 1, again + (backend.runs > 1)
    print_table(
        "Ordinary frames, on the tensorrt target",
        ["Frames", "Run again", "`truncated`"],
        [[frames, again, cut]],
    )


if __name__ == "__main__":
    main()
