"""Live prompts: what a frame costs beside a fixed export, and how long a switch takes.

The exports are kept in the work folder, so a second run only times. OWL-ViT is downloaded once.
"""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import cv2
import numpy as np
from common import arguments, print_machine, print_table

from edgecal import sdk
from edgecal.runtime import Detector
from edgecal.runtime.prompts.files import Prompts

OWL = "google/owlvit-base-patch32"
WORDS = (["bear", "teddy bear", "forklift"], ["hard hat", "safety vest", "ladder", "traffic cone"])


def seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def exported(path: Path, source: Path | str, **options: object) -> Path:
    if not path.exists():
        sdk.export(source, path, **options)
    return path


def stand_in(data: Path, work: Path, count: int) -> tuple[Path, Path, Prompts]:
    """A fixed export of `count` prompts, a live one with room for them, and the prompts."""
    rows = np.load(data / "models/text_1203.npy").reshape(1203, -1)[:count]
    prompts, paths = Prompts(tuple(f"class {index}" for index in range(count)), rows), []
    for kind, used, room in (("fixed", count, None), ("live", 2, count)):
        np.save(work / "text.npy", rows[:used])
        options = {"classes": prompts.names[:used], "text_embeddings": work / "text.npy", "max_prompts": room}
        paths.append(exported(work / f"{kind}-{count}.onnx", data / "models/world_n.safetensors", **options))
    return paths[0], paths[1], prompts


def compared(name: str, fixed: Detector, live: Detector, frames: list[np.ndarray]) -> list[str]:
    """The two take turns on each frame, and in going first."""
    times, gap = [], 0.0
    for index, frame in enumerate(map(fixed.prepare, frames)):
        found = {id(x): x(frame) for x in ((fixed, live) if index % 2 else (live, fixed))}
        times.append((fixed.graph_seconds, live.graph_seconds))
        gap = max(gap, np.abs(found[id(fixed)].confidence - found[id(live)].confidence).max(initial=0))
    names = live.class_names
    switch = median(seconds(lambda: live.set_prompts(names[::-1])) for _ in range(5))
    extra = median(ours / theirs - 1 for theirs, ours in times[1:])
    frame_ms = 1000 * median(theirs for theirs, _ in times[1:])
    return [name, str(len(names)), f"{frame_ms:.0f}", f"{extra:+.1%}", f"{gap:.0e}", f"{1000 * switch:.1f}"]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--frames", type=int, default=41, help="for the stand-in; OWL-ViT gets a quarter")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    frames = [
        cv2.imread(str(path)) for path in sorted((options.data / "coco").rglob("*.jpg"))[: options.frames]
    ]
    rows = []
    for count in (32, 80, 1203):
        fixed, live, prompts = stand_in(options.data, options.work, count)
        rows.append(compared("The stand-in", Detector(fixed), Detector(live, prompts=prompts), frames))

    fixed = exported(options.work / "owl-fixed.onnx", OWL, classes="coco")
    detector = Detector(exported(options.work / "owl-live.onnx", OWL, classes="person,dog", max_prompts=80))
    first, later = (seconds(lambda words=words: detector.set_prompts(words)) for words in WORDS)
    many = seconds(lambda: detector.set_prompts("coco"))
    rows.append(compared("OWL-ViT", Detector(fixed), detector, frames[: len(frames) // 4 + 1]))

    print_machine()
    header = [
        "Model",
        "Prompts",
        "Fixed, ms",
        "Live costs",
        "Largest gap in score",
        "Switch to known ones, ms",
    ]
    print_table("A frame", header, rows)
    header = ["3 words, with opening the encoder", "4 more", "76 more"]
    print_table("A switch to new words, in seconds", header, [[f"{x:.2f}" for x in (first, later, many)]])


if __name__ == "__main__":
    main()
