"""The formats of labels, a file for each. A reader states what its files say; `assembly` does the rest."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from edgecal.sdk.datasets.dataset import Dataset
from edgecal.sdk.datasets.formats import answers, coco, cvat, kitti, label_studio, labelme, voc, yolo
from edgecal.sdk.datasets.reading import Listing, Reading


@dataclass(frozen=True)
class Format:
    name: str
    recognises: Callable[[Path, str], bool]
    """From a file's path and its first few thousand characters."""
    read: Callable[[list[Path], Reading], Listing | Dataset]
    """Given every file that it recognised."""
    per_image: bool = False
    uses_nearby_files: bool = True
    """Whether it may need files that it does not recognise, such as lists of each split's images."""


_COCO = Format("COCO", coco.recognises, coco.read, uses_nearby_files=False)
_VOC = Format("Pascal VOC", voc.recognises, voc.read, per_image=True)
_YOLO = Format("YOLO", yolo.recognises, yolo.read)

# A file belongs to the first that recognises it.
FORMATS = (
    _YOLO,
    Format("CVAT", cvat.recognises, cvat.read, uses_nearby_files=False),
    _VOC,
    Format("LabelMe", labelme.recognises, labelme.read, per_image=True),
    Format("Label Studio", label_studio.recognises, label_studio.read, uses_nearby_files=False),
    _COCO,
    Format("answers", answers.recognises, answers.read, uses_nearby_files=False),
    Format("KITTI", kitti.recognises, kitti.read, per_image=True),
)
LAST_RESORTS = {".json": _COCO, ".xml": _VOC, ".yaml": _YOLO, ".yml": _YOLO}
