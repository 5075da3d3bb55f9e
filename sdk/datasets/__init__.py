"""Reading labelled images, with the format recognised unaided."""

import os
from dataclasses import replace
from pathlib import Path

from typing_extensions import Unpack

from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.keywords import check_keywords
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.frames.sources import Frames, Source, list_images, open_source
from edgecal.sdk.datasets.dataset import Dataset
from edgecal.sdk.datasets.locate import with_images
from edgecal.sdk.datasets.options import LabelKeywords, LabelOptions

_LABEL_SUFFIXES = (".json", ".yaml", ".yml", ".xml")
_SPLIT_FOLDERS = ("val", "valid", "test", "train")


def open_frames(
    source: PathLike | Dataset, options: LabelOptions, need_labels: bool = True
) -> tuple[Source, Dataset | None]:
    """The frames of a data set together with it, or of anything else that `open_source` takes."""
    if not isinstance(source, Dataset):
        if not need_labels and os.path.isdir(source) and options == LabelOptions():  # noqa: PTH112
            return open_source(source), None
        if not (os.path.exists(source) and _label_files(Path(source), options.split)):  # noqa: PTH110 (a pipeline is no path)
            return open_source(source), None
        source = load_dataset(source, options)
    return Frames(source.image_paths, source.name, source.image_names), source


def read_dataset(path: PathLike, *, find_images: bool = True, **options: Unpack[LabelKeywords]) -> Dataset:
    """Read COCO, Roboflow or LVIS JSON, a YOLO folder or YAML file, or a folder of Pascal VOC XML."""
    check_keywords("read_dataset", options, LabelKeywords)
    return load_dataset(path, LabelOptions(**options), find_images)


def load_dataset(path: PathLike, options: LabelOptions, find_images: bool = True) -> Dataset:
    images, split = options.images, options.split
    path, folder = Path(path), None if images is None else Path(images)
    if not path.exists():
        raise EdgecalError(f"Cannot find the data set {path}.")
    if folder is not None and not folder.is_dir():
        raise EdgecalError(f"--images must name a folder; {folder} is not one.")
    files = _label_files(path, split)
    if not files:
        raise EdgecalError(
            f"Cannot find labels in {path}. "
            "Expected COCO JSON, a YOLO YAML file or classes.txt, or Pascal VOC XML."
        )
    if len(files) > 1 and files[0].suffix.lower() != ".xml":
        raise EdgecalError(
            f"{path} holds several labels files ({', '.join(f.name for f in files[:5])}). Name one."
        )
    dataset = _read(files, path if path.is_dir() else path.parent, folder, split)
    dataset = replace(dataset, label_files=tuple(files))
    if not dataset.image_names:
        raise EdgecalError(f"The data set {path} lists no images.")
    if dataset.image_paths or not find_images:
        return dataset
    home, stem = files[0].resolve().parent, files[0].stem.rpartition("_")[2]
    # COCO keeps annotations/instances_val2017.json beside val2017/, and VOC Annotations/ beside JPEGImages/.
    beside = [
        base / name
        for base in (home, home.parent)
        for name in ("images", "JPEGImages", stem, f"images/{stem}")
    ]
    near = [place for place in beside if place.is_dir()]
    return with_images(dataset, [folder] if folder else [*near[:1], home, *near[1:], home.parent])


def _read(files: list[Path], root: Path, images: Path | None, split: str | None) -> Dataset:
    suffix = files[0].suffix.lower()
    if suffix == ".json":
        from edgecal.sdk.datasets.coco import read_coco

        return read_coco(files[0])
    if suffix == ".xml":
        from edgecal.sdk.datasets.voc import read_voc

        return read_voc(files, root.resolve().name)
    from edgecal.sdk.datasets import yolo

    if suffix in (".yaml", ".yml"):
        return yolo.read_yaml(files[0], split, images)
    root = root.parent if root.name == "labels" else root
    return yolo.read_folder(
        root, yolo.read_names_file(files[0]), list_images(images or root), root.resolve().name
    )


def _label_files(path: Path, split: str | None) -> list[Path]:
    from edgecal.sdk.datasets.yolo import NAME_FILES

    if not path.is_dir():
        return [path] if path.suffix.lower() in _LABEL_SUFFIXES or path.name in NAME_FILES else []
    inner = [split] if split else _SPLIT_FOLDERS
    for folder in (path, *(path / name for name in ("annotations", "Annotations", *inner))):
        files = sorted(f for f in folder.iterdir() if not f.name.startswith(".")) if folder.is_dir() else []
        names = [folder / name for name in NAME_FILES if (folder / name).is_file()][:1]
        for suffixes in ((".yaml", ".yml"), (".xml",), (), (".json",)):
            if found := [file for file in files if file.suffix.lower() in suffixes] if suffixes else names:
                return found
    return []
