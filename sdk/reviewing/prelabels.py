"""`prelabel`: distinct frames with the model's boxes, for a person to correct in a labelling tool."""

import re
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import msgspec
import numpy as np

from edgecal.runtime.common import defaults
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.kinds import Kind, first_bytes, last_bytes
from edgecal.runtime.common.outputs import Output, Outputs
from edgecal.runtime.common.reports import Block, with_progress
from edgecal.runtime.detections import Detections
from edgecal.runtime.detector import Detector
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.frames.images import Picture, decode_image
from edgecal.sdk.reviewing import settings
from edgecal.sdk.reviewing.footage import Footage, Still, as_jpeg, named_classes, opened_scan

MARK = "Prelabels by edgecal"
_COCO, _ZIP = "annotations/instances_default.json", "cvat.zip"
_TASKS, _INTERFACE = "label-studio/tasks.json", "label-studio/interface.xml"
_SHOWN_BY_BROWSERS = (".jpg", ".jpeg", ".png")


def _marked(name: str, end: bool = False) -> Kind:
    """A labelling tool's export drops the mark, so a file that a person has corrected is never replaced."""
    return Kind(name, lambda path: MARK.encode() in (last_bytes if end else first_bytes)(path))


_KINDS = {
    _COCO: _marked("file of prelabels"),
    _ZIP: _marked("archive of prelabels", end=True),
    _TASKS: _marked("file of Label Studio tasks"),
    _INTERFACE: _marked("Label Studio interface"),
}


@dataclass(frozen=True)
class Prelabels:
    """The folder that `prelabel` wrote."""

    output: str
    frames: int
    boxes: int
    files: dict[str, str]
    """The paths of "coco", "cvat", "label_studio_tasks" and "label_studio_interface"."""
    notes: tuple[str, ...]

    @property
    def data(self) -> dict[str, Any]:
        """What `--json` prints."""
        return asdict(self) | {"notes": list(self.notes)}


@dataclass(frozen=True)
class _Frame:
    name: str
    path: Path
    width: int
    height: int
    found: Detections


def prelabel(
    model: PathLike | Detector,
    source: Footage,
    output: PathLike,
    frames: int = settings.PRELABELLED_FRAMES,
    *,
    threshold: float | str = defaults.THRESHOLD,
    classes: Iterable[str] | None = None,
    backend: str | None = None,
    threads: int | None = None,
    overwrite: bool = False,
) -> Prelabels:
    """Write distinct frames with the model's boxes, as a COCO data set for CVAT and Label Studio.

    Args:
        model: A detector, exported or not.
        source: A video, folder, camera, stream, data set or list of frames.
        output: The folder to write.
        frames: How many frames to pick, from all over the footage.
        threshold: The confidence from which a box is written: a number, or a stored set's name.
        classes: List and box these classes only.
        backend: What runs the model. By default the file decides.
        threads: CPU threads for the model.
        overwrite: Whether to replace files in `output` that are not earlier prelabels.

    Returns:
        What was written.

    Raises:
        EdgecalError: The model or footage cannot be read, or a file cannot or must not be written.
    """
    if frames < 1:
        raise EdgecalError(f"Expected at least 1 frame; got {frames}.")
    folder, outputs = Path(output), Outputs([model, source], overwrite)
    files = {name: outputs.claim(folder / name, kind) for name, kind in _KINDS.items()}
    picked = []
    with opened_scan(model, source, outputs, backend, threads) as scan:
        detector = scan.detector
        names = np.array(detector.class_names)[named_classes(detector, classes)].tolist()
        for still, _ in with_progress(islice(scan.new_frames(frames), frames), "Picking frames", frames):
            picture = decode_image(still.content, still.name)
            found = detector(picture, threshold, classes=names, one_label=True)
            still = _for_any_tool(still, picture)
            path = folder / "images" / still.file_name
            # The name holds a digest of the content, so a file that has it is this very picture.
            if not path.exists():
                Output(path).write(still.content)
            picked.append(_Frame(still.name, path, *picture.size, found))
    coco = msgspec.json.encode(_coco(picked, names))
    with files[_ZIP].scratch() as scratch, zipfile.ZipFile(scratch, "w") as archive:
        archive.comment = MARK.encode()
        archive.writestr(_COCO, coco)
        for frame in picked:
            archive.write(frame.path, f"images/default/{frame.path.name}")
    files[_COCO].write(coco)
    files[_TASKS].write(msgspec.json.encode([_task(frame) for frame in picked]))
    files[_INTERFACE].write(_interface(names))
    notes = [f"{scan.source.name} gave only {len(picked)} distinct frames."] if len(picked) < frames else []
    keys = ("coco", "cvat", "label_studio_tasks", "label_studio_interface")
    written = dict(zip(keys, map(str, files.values()), strict=True))
    boxes = sum(len(frame.found) for frame in picked)
    return Prelabels(str(folder), len(picked), boxes, written, (*notes, *scan.notes))


def render_prelabels(result: Prelabels) -> list[Block]:
    files = result.files
    return [
        f"Wrote {result.frames} frames with {result.boxes} of the model's boxes to {result.output}.",
        *result.notes,
        f"CVAT: in a new project, import {files['cvat']} as a data set in the format COCO 1.0.",
        f"Label Studio: serve {result.output} as local files, paste {files['label_studio_interface']} as the "
        f"labelling interface, and import {files['label_studio_tasks']}.",
        "Delete the wrong boxes, mend the loose ones and add every missed object. "
        "Then give the tool's export to 'edgecal calibrate'.",
    ]


def _for_any_tool(still: Still, picture: Picture) -> Still:
    """In a format that browsers show, and without EXIF data, on whose rotation the tools disagree."""
    if still.suffix in _SHOWN_BY_BROWSERS and not re.search(b"Exif\0\0|eXIf", still.content):
        return still
    return Still(still.name, as_jpeg(picture.pixels), ".jpg")


def _boxes(frame: _Frame) -> Iterable[tuple[list[float], str, float]]:
    """Each box's left, top, width and height, with its class and confidence."""
    xyxy = frame.found.xyxy.astype(float).round(2)
    boxes = np.hstack([xyxy[:, :2], (xyxy[:, 2:] - xyxy[:, :2]).round(2)]).tolist()
    scores = frame.found.confidence.astype(float).round(4).tolist()
    return zip(boxes, frame.found.class_name.tolist(), scores, strict=True)


def _coco(frames: Sequence[_Frame], names: Sequence[str]) -> dict[str, Any]:
    ids = {name: number for number, name in enumerate(dict.fromkeys(names), 1)}
    rows = [(image, *box) for image, frame in enumerate(frames, 1) for box in _boxes(frame)]
    return {
        "info": {"description": f"{MARK}: a model's boxes, which no person has checked."},
        "licenses": [],
        "categories": [{"id": number, "name": name, "supercategory": ""} for name, number in ids.items()],
        "images": [
            {"id": number, "file_name": frame.path.name, "width": frame.width, "height": frame.height}
            for number, frame in enumerate(frames, 1)
        ],
        "annotations": [
            {"id": number, "image_id": image, "category_id": ids[name], "bbox": box, "score": score}
            | {"area": round(box[2] * box[3], 2), "iscrowd": 0, "segmentation": []}
            for number, (image, box, name, score) in enumerate(rows, 1)
        ],
    }


def _task(frame: _Frame) -> dict[str, Any]:
    """Label Studio imports only its own JSON, in which a box is in percent of the image."""
    results = []
    for number, (box, name, score) in enumerate(_boxes(frame)):
        percent = 100 * np.array(box) / np.tile([frame.width, frame.height], 2)
        value = dict(zip(("x", "y", "width", "height"), percent.clip(0, 100).round(4).tolist(), strict=True))
        results.append(
            {"id": f"box{number}", "type": "rectanglelabels", "from_name": "label", "to_name": "image"}
            | {"original_width": frame.width, "original_height": frame.height, "image_rotation": 0}
            | {"value": value | {"rotation": 0, "rectanglelabels": [name]}, "score": score}
        )
    return {
        "data": {"image": f"/data/local-files/?d=images/{quote(frame.path.name)}"},
        "predictions": [{"model_version": MARK, "result": results}],
    }


def _interface(names: Sequence[str]) -> bytes:
    view = Element("View")
    SubElement(view, "Image", name="image", value="$image", zoom="true")
    labels = SubElement(view, "RectangleLabels", name="label", toName="image")
    for name in dict.fromkeys(names):
        SubElement(labels, "Label", value=name)
    indent(view)
    return f"<!-- {MARK} -->\n{tostring(view, 'unicode')}\n".encode()
