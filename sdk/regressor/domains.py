"""More domains from one labelled data set: its images blurred, noisy, darker, compressed and farther away."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import msgspec
import numpy as np
from typing_extensions import Unpack

from edgecal.runtime.common import kinds
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.keywords import check_keywords, pick_options
from edgecal.runtime.common.outputs import Outputs
from edgecal.runtime.common.reports import Block
from edgecal.runtime.detector import Detector
from edgecal.runtime.formats.run import Run
from edgecal.runtime.frames.letterbox import Letterboxed
from edgecal.runtime.frames.sources import Frames
from edgecal.sdk.commands.collection import collect
from edgecal.sdk.datasets import load_dataset
from edgecal.sdk.datasets.options import LabelKeywords, LabelOptions
from edgecal.sdk.regressor.options import DEFAULT_DOMAIN_IMAGES
from edgecal.sdk.runs.collecting import observe_in_parts
from edgecal.sdk.runs.joining import join_runs

CLEAN = "clean"
# Each takes the letterbox's content, a strength in the network's pixels or grey levels, and a generator.
Corruption = Callable[[np.ndarray, float, np.random.Generator], np.ndarray]


def _blur(pixels: np.ndarray, sigma: float, _: np.random.Generator) -> np.ndarray:
    return cv2.GaussianBlur(pixels, (0, 0), sigma)


def _noise(pixels: np.ndarray, sigma: float, random: np.random.Generator) -> np.ndarray:
    noise = np.float32(sigma) * random.standard_normal(pixels.shape, np.float32)
    return np.clip(pixels + noise, 0, 255).astype(np.uint8)


def _brightness(pixels: np.ndarray, gain: float, _: np.random.Generator) -> np.ndarray:
    return cv2.convertScaleAbs(pixels, alpha=gain)


def _compression(pixels: np.ndarray, quality: float, _: np.random.Generator) -> np.ndarray:
    _written, jpeg = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, int(quality)])
    return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))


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


@dataclass(frozen=True)
class Domains:
    """What `derive_domains` wrote."""

    runs: tuple[Path, ...]
    """The clean run, then one per corruption and strength."""
    images: int
    """In each run."""
    messages: tuple[str, ...]
    """What was worth telling when the data set was read."""

    @property
    def data(self) -> dict[str, Any]:
        return {"runs": [str(path) for path in self.runs]}


def derive_domains(
    model: PathLike,
    dataset: PathLike,
    output: PathLike,
    *,
    limit: int = DEFAULT_DOMAIN_IMAGES,
    backend: str | None = None,
    threads: int | None = None,
    overwrite: bool = False,
    **options: Unpack[LabelKeywords],
) -> Domains:
    """Collect a run on a data set's clean images, and one for each corruption and strength.

    Args:
        model: An exported model or an engine.
        dataset: A labels file, or a data set's folder.
        output: The folder for the runs. They are written once all of them are collected.
        limit: Use only the first so many images.
        backend: What runs the model; by default the file decides.
        threads: CPU threads; by default all cores.
        overwrite: Whether the runs may replace files that are not runs.
        **options: How to read the data set: the fields of `LabelOptions`.

    Returns:
        The runs' paths, for `fit_regressor`.

    Raises:
        EdgecalError: The model or the data set cannot be read, or a run cannot be written.
    """
    check_keywords("derive_domains", options, LabelKeywords)
    label_options = pick_options(LabelOptions, options)
    corruptions = [
        (family, strength) for family, (_, strengths) in FAMILIES.items() for strength in strengths
    ]
    names = [CLEAN, *(f"{family}-{strength:g}" for family, strength in corruptions)]
    outputs = Outputs([model, dataset], overwrite)
    files = [outputs.claim(Path(output, f"{name}.npz"), kinds.RUN) for name in names]
    data = load_dataset(dataset, label_options)
    outputs.protect(data.files)
    with Detector(model, backend=backend, threads=threads, monitor=False) as detector:
        clean = collect(detector, data, class_map=label_options.class_map, limit=limit)
        frames = Frames(data.image_paths[:limit], data.name, data.image_names)
        runs = [clean, *(_corrupted_run(detector, frames, clean, *corruption) for corruption in corruptions)]
    for run, file in zip(runs, files, strict=True):
        run.save(file)
    return Domains(tuple(file.path for file in files), len(clean.image_names), clean.info.messages)


def render_domains(domains: Domains) -> Iterator[Block]:
    yield f"Wrote {len(domains.runs)} runs of {domains.images} images each to {domains.runs[0].parent}."
    yield from domains.messages


def domain_name(run: Run) -> str:
    info = run.info
    return info.source if info.family is None else f"{info.source} {info.family} {info.strength:g}"


def _corrupted_run(detector: Detector, frames: Frames, clean: Run, family: str, strength: float) -> Run:
    dataset = f"{clean.info.dataset} {family} {strength:g}"
    info = msgspec.structs.replace(clean.info, family=family, strength=strength, dataset=dataset)
    alter = partial(corrupt, family=family, strength=strength)
    run = join_runs(list(observe_in_parts(detector, frames, info, frames.count, alter)))
    assert clean.labels is not None
    scale = strength if family == "distance" else 1
    return replace(run, labels=replace(clean.labels, xyxy=clean.labels.xyxy * scale))
