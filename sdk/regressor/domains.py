"""More domains from one labelled data set: its images blurred, noisy, darker, compressed and farther away."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import msgspec
import numpy as np

from edgecal.runtime.common.files import PathLike, check_output
from edgecal.runtime.common.reports import Report
from edgecal.runtime.detector import Detector
from edgecal.runtime.formats.run import Run
from edgecal.runtime.frames.letterbox import Letterboxed
from edgecal.runtime.frames.sources import Frames
from edgecal.sdk.commands.collection import collect, observe_in_parts
from edgecal.sdk.datasets import read_dataset
from edgecal.sdk.datasets.options import ClassMap
from edgecal.sdk.runs.joining import join_runs

CLEAN = "clean"
# Each takes the letterbox's content, a strength in the network's pixels or grey levels, and a generator.
Corruption = Callable[[np.ndarray, float, np.random.Generator], np.ndarray]


def _blur(pixels: np.ndarray, sigma: float, _: np.random.Generator) -> np.ndarray:
    return cv2.GaussianBlur(pixels, (0, 0), sigma)


def _noise(pixels: np.ndarray, sigma: float, random: np.random.Generator) -> np.ndarray:
    return np.clip(
        pixels + np.float32(sigma) * random.standard_normal(pixels.shape, np.float32), 0, 255
    ).astype(np.uint8)


def _brightness(pixels: np.ndarray, gain: float, _: np.random.Generator) -> np.ndarray:
    return cv2.convertScaleAbs(pixels, alpha=gain)


def _compression(pixels: np.ndarray, quality: float, _: np.random.Generator) -> np.ndarray:
    return np.asarray(
        cv2.imdecode(
            cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, int(quality)])[1], cv2.IMREAD_COLOR
        )
    )


def _pixelation(pixels: np.ndarray, block: float, _: np.random.Generator) -> np.ndarray:
    height, width = pixels.shape[:2]
    small = cv2.resize(
        pixels, (max(int(width / block), 1), max(int(height / block), 1)), interpolation=cv2.INTER_AREA
    )
    return cv2.resize(small, (width, height), interpolation=cv2.INTER_NEAREST)


def _banding(pixels: np.ndarray, levels: float, _: np.random.Generator) -> np.ndarray:
    step = 255 / (levels - 1)
    return cv2.LUT(pixels, (np.round(np.arange(256) / step) * step).astype(np.uint8))


def _speckle(pixels: np.ndarray, share: float, random: np.random.Generator) -> np.ndarray:
    draw = random.random((*pixels.shape[:2], 1))
    return np.where(draw < share / 2, 0, np.where(draw > 1 - share / 2, 255, pixels)).astype(np.uint8)


def _distance(pixels: np.ndarray, scale: float, _: np.random.Generator) -> np.ndarray:
    """Shrunk into the top left corner, on the frame's mean colour."""
    height, width = (max(round(side * scale), 1) for side in pixels.shape[:2])
    farther = np.full_like(pixels, cv2.mean(pixels)[:3])
    farther[:height, :width] = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
    return farther


FAMILIES: dict[str, tuple[Corruption, tuple[float, ...]]] = {
    "blur": (_blur, (1.5, 3, 5)),
    "noise": (_noise, (12, 25, 40)),
    "brightness": (_brightness, (0.3, 0.1, 2.5)),
    "compression": (_compression, (20, 10, 5)),
    # These fool a detector as compression does, so each has a relative to learn from when it is held out.
    "pixelation": (_pixelation, (3, 6)),
    "banding": (_banding, (5, 3)),
    "speckle": (_speckle, (0.02, 0.08)),
    "distance": (_distance, (0.5, 0.3)),
}


def corrupt(ready: Letterboxed, seed: int, family: str, strength: float) -> Letterboxed:
    at, image = ready.placement, ready.image.copy()
    content = image[0, at.top : at.top + at.height, at.left : at.left + at.width]
    content[...] = FAMILIES[family][0](np.ascontiguousarray(content), strength, np.random.default_rng(seed))
    return Letterboxed(image, at)


def derive_domains(
    model: PathLike,
    dataset: PathLike,
    output: PathLike,
    *,
    limit: int = 300,
    images: PathLike | None = None,
    split: str | None = None,
    class_map: ClassMap = None,
    backend: str | None = None,
    threads: int | None = None,
) -> Report:
    """Write a run on the clean images, and one per corruption and strength, into the folder `output`."""
    paths = [Path(output, f"{CLEAN}.npz")]
    check_output(paths[0])
    data = read_dataset(dataset, images=images, split=split)
    with Detector(model, backend=backend, threads=threads, monitor=False) as detector:
        clean = collect(detector, data, paths[0], class_map=class_map, limit=limit)
        frames = Frames(data.image_paths[:limit], data.name, data.image_names)
        for family, (_, strengths) in FAMILIES.items():
            for strength in strengths:
                paths.append(Path(output, f"{family}-{strength:g}.npz"))
                _corrupted_run(detector, frames, clean, family, strength).save(paths[-1])
    summary = f"Wrote {len(paths)} runs of {len(clean.image_names)} images each to {output}."
    return Report({"runs": list(map(str, paths))}, [summary, *clean.info.notes["messages"]])


def domain_name(run: Run) -> str:
    notes = run.info.notes
    return run.info.source + (f" {notes['family']} {notes['strength']:g}" if "family" in notes else "")


def _corrupted_run(detector: Detector, frames: Frames, clean: Run, family: str, strength: float) -> Run:
    notes = clean.info.notes | {"family": family, "strength": strength}
    info = msgspec.structs.replace(
        clean.info, notes=notes, dataset=f"{clean.info.dataset} {family} {strength:g}"
    )
    alter = partial(corrupt, family=family, strength=strength)
    run = join_runs(list(observe_in_parts(detector, frames, info, frames.count, alter)))
    assert clean.labels is not None
    return replace(
        run, labels=replace(clean.labels, xyxy=clean.labels.xyxy * (strength if family == "distance" else 1))
    )
