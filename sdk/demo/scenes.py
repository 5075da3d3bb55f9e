"""Synthetic scenes of shapes among clutter, each made from a seed."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from edgecal.runtime.common.outputs import Output
from edgecal.sdk.runs.picture_writers import encode_drawn

CLASS_NAMES = ("disc", "hexagon", "square", "triangle", "star", "cross")
DESCRIPTION = "Synthetic scenes from edgecal's demo"
_FRAME_SIZES = ((320, 240), (240, 320), (320, 180), (288, 288))


@dataclass(frozen=True)
class Scene:
    pixels: np.ndarray
    xyxy: np.ndarray
    class_id: np.ndarray


def make_scene(seed: int) -> Scene:
    random = np.random.default_rng(seed)
    width, height = _FRAME_SIZES[random.integers(len(_FRAME_SIZES))]
    frame = np.array([width, height])
    wash = random.integers(30, 226, (4, 4, 3), np.uint8)
    pixels = cv2.resize(wash, (width, height), interpolation=cv2.INTER_CUBIC)
    for _ in range(random.integers(3, 9)):
        blob = random.uniform(0, frame) + random.normal(0, random.uniform(4, 20), (6, 2))
        _fill(pixels, blob, random)

    class_id = random.integers(len(CLASS_NAMES), size=random.integers(2, 10))
    # Large shapes go first, so that none is wholly hidden.
    radii = np.sort(np.exp(random.uniform(np.log(5), np.log(60), len(class_id))))[::-1]
    boxes = []
    for index, radius in zip(class_id, radii, strict=True):
        turn = random.uniform(0, 2 * np.pi)
        rotation = np.array([[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]])
        outline = _outline(CLASS_NAMES[index]) @ rotation * radius * random.uniform(0.8, 1.2, 2)
        outline += random.uniform(radius / 2, frame - radius / 2)
        _fill(pixels, outline, random)
        boxes.append([*np.maximum(outline.min(0), 0), *np.minimum(outline.max(0), frame)])

    blurred = cv2.GaussianBlur(pixels, (0, 0), random.uniform(0.3, 1.5))
    noise = random.standard_normal((height, width, 1), np.float32) * np.float32(random.uniform(2, 14))
    return Scene(np.clip(blurred + noise, 0, 255).astype(np.uint8), np.array(boxes), class_id)


def picture_name(seed: int) -> str:
    return f"{seed:05}.jpg"


def write_scenes(labels: Path, seeds: Iterable[int]) -> Path:
    """Write a COCO labels file, with its pictures in `images` beside it. The caller has claimed them."""
    images, annotations = [], []
    for seed in seeds:
        scene = make_scene(seed)
        name = picture_name(seed)
        Output(labels.parent / "images" / name).write(encode_drawn(scene.pixels, ".jpg"))
        height, width = scene.pixels.shape[:2]
        images.append({"id": seed, "file_name": name, "width": width, "height": height})
        for (x1, y1, x2, y2), index in zip(scene.xyxy.tolist(), scene.class_id.tolist(), strict=True):
            box = [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)]
            annotations.append(
                {"image_id": seed, "category_id": index + 1, "bbox": box, "area": box[2] * box[3]}
            )
    document = {
        "info": {"description": DESCRIPTION},
        "categories": [{"id": index + 1, "name": name} for index, name in enumerate(CLASS_NAMES)],
        "images": images,
        "annotations": [{"id": index + 1, "iscrowd": 0, **row} for index, row in enumerate(annotations)],
    }
    Output(labels).write(json.dumps(document).encode())
    return labels


def _outline(name: str) -> np.ndarray:
    if name == "cross":
        arm = np.array([1 - 0.3j, 1 + 0.3j, 0.3 + 0.3j])
        points = np.concatenate([arm * 1j**quarter for quarter in range(4)])
    else:
        corners = {"disc": 32, "hexagon": 6, "square": 4, "triangle": 3, "star": 10}[name]
        points = np.exp(2j * np.pi * np.arange(corners) / corners)
        if name == "star":
            points[1::2] *= 0.45
    return np.stack([points.real, points.imag], axis=1)


def _fill(pixels: np.ndarray, outline: np.ndarray, random: np.random.Generator) -> None:
    colour = random.integers(0, 256, 3).tolist()
    cv2.fillPoly(pixels, [np.round(outline * 16).astype(np.int32)], colour, cv2.LINE_AA, shift=4)
