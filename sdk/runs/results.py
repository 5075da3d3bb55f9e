"""A results file and its labels, as a run."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import onnx.utils

from edgecal.exporters.tail.context import SURVIVOR_FEATURES, survivor_features_model
from edgecal.runtime.calibration.context import ContextReader
from edgecal.runtime.calibration.tables import logit
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import MAX_CANDIDATES
from edgecal.runtime.formats.run import Run, RunInfo, Survivors
from edgecal.runtime.inference.boxes import relative_sizes
from edgecal.sdk.datasets import load_dataset
from edgecal.sdk.datasets.boxes import are_shares, to_corners
from edgecal.sdk.datasets.classes import IGNORE, match_classes, read_class_map, renamed_classes
from edgecal.sdk.datasets.dataset import Dataset, Id, first_few, id_key
from edgecal.sdk.datasets.locate import path_parts, stem_keys
from edgecal.sdk.datasets.options import LabelOptions
from edgecal.sdk.labelcheck.numbering import choose_numbering, classes_of
from edgecal.sdk.runs.results_file import Columns, ResultsFile
from edgecal.sdk.scoring.parallel import side_by_side

_UNLISTED = -1
_FRAMES_PER_TASK = 64


@dataclass(frozen=True)
class Results:
    run: Run
    rows: np.ndarray
    """Each of the run's detections' place in the file."""
    dataset: Dataset
    notes: tuple[str, ...]
    """On how the results file was read. The run's messages have them too."""


def read_results(
    path: PathLike | ResultsFile,
    labels: PathLike,
    options: LabelOptions | None = None,
    *,
    features: Collection[str] = SURVIVOR_FEATURES,
    every_row: bool = False,
) -> Results:
    """Rows on the images of another split are left out, unless the caller needs `every_row`."""
    options = options or LabelOptions()
    dataset = load_dataset(labels, replace(options, results_box_format=None, results_ids=None), False)
    if dataset.labels.answers is not None:
        raise EdgecalError(
            f"{labels} holds answers. Run 'edgecal calibrate' or 'collect' on it, with a model."
        )
    if not dataset.image_sizes.all():
        raise EdgecalError(
            f"{labels} must give every image's width and height, since box sizes are relative. "
            "Add them, or name the images' folder with --images."
        )
    file = path if isinstance(path, ResultsFile) else ResultsFile(path)
    columns, notes, both = file.columns(), list[str](), f"{file.path} and {labels}"
    image_of, by_name = _match_images(columns, dataset, both, every_row, notes)
    image = image_of[columns.image]
    rows = _best_first(image, columns.scores)[np.count_nonzero(image == _UNLISTED) :]
    image, category, logits = image[rows], columns.category[rows], logit(columns.scores[rows])
    xyxy = _corners(
        columns.boxes.take(rows, 0), options.results_box_format, dataset.image_sizes.take(image, 0), notes
    )
    categories = columns.categories
    del columns

    # A results file from Ultralytics names its images, and counts its classes from 1.
    likely = "index+1" if by_name and not dataset.has_ids and 0 not in categories else "labels"
    raw = Survivors(image, category, xyxy, logits, np.zeros(0), {})
    numbering = choose_numbering(raw, categories, dataset, options.results_ids, likely, both, notes)
    class_of = classes_of(categories, numbering, dataset)
    unlisted = np.flatnonzero(class_of < 0)
    class_of[unlisted] = len(dataset.class_names) + np.arange(len(unlisted))

    own_names = renamed_classes(dataset.class_names, options.class_map)
    names = (*own_names, *(f"category {categories[index]}" for index in unlisted))
    regions = {label: to for label, to in read_class_map(options.class_map).items() if to == IGNORE}
    match = match_classes(own_names, names, regions)
    # Names may repeat within a labels file, so its own numbering stands.
    own = np.where(match.to_model >= 0, np.arange(len(match.to_model)), match.to_model)
    messages = (*dataset.notes, *notes, *match.notes)
    run = Run(
        RunInfo(class_names=names, source=dataset.name, dataset=dataset.digest(), messages=messages),
        np.array(dataset.image_names),
        dataset.image_sizes,
        with_features(image, class_of[category], xyxy, logits, dataset.image_sizes, features),
        replace(match, to_model=own).relabel(dataset.labels),
    )
    return Results(run, rows, dataset, tuple(notes))


def with_features(
    image: np.ndarray,
    class_id: np.ndarray,
    xyxy: np.ndarray,
    logits: np.ndarray,
    image_sizes: np.ndarray,
    features: Collection[str] = SURVIVOR_FEATURES,
) -> Survivors:
    """Give sorted detections their size and context, from the very nodes that an exported graph uses."""
    starts = np.searchsorted(image, np.arange(len(image_sizes) + 1))
    if np.diff(starts).max() > MAX_CANDIDATES:
        raise EdgecalError(
            f"Expected at most {MAX_CANDIDATES} detections per image; one has {np.diff(starts).max()}."
        )
    names = [name for name in SURVIVOR_FEATURES if name in features]
    read = ContextReader(_model_of(names)) if names else None
    size = np.zeros(len(image), np.float32)
    context = {name: np.zeros(len(image), np.float32) for name in names}

    def describe(frames: np.ndarray) -> None:
        rows = slice(starts[frames[0]], starts[frames[-1] + 1])
        sides = image_sizes[image[rows]].astype(np.float32)
        boxes = np.clip(xyxy[rows].astype(np.float32), 0, np.tile(sides, 2))
        size[rows] = relative_sizes(boxes, np.maximum(sides[:, 0], sides[:, 1]))
        if read is not None:
            ends = starts[frames + 1] - rows.start
            for name, values in read.features(
                boxes, class_id[rows], logits[rows], ends, image_sizes[frames]
            ).items():
                context[name][rows] = values

    frames = np.flatnonzero(np.diff(starts))
    tasks = [frames[first : first + _FRAMES_PER_TASK] for first in range(0, len(frames), _FRAMES_PER_TASK)]
    # ONNX Runtime lets go of the interpreter while it runs.
    side_by_side(describe, tasks, _FRAMES_PER_TASK * int(np.diff(starts).max()))
    return Survivors(image, class_id, xyxy, logits, size, context)


def _model_of(features: list[str]) -> bytes:
    """Without the nodes that only other features need."""
    model = survivor_features_model()
    inputs = [entry.name for entry in model.graph.input]
    return onnx.utils.Extractor(model).extract_model(inputs, features).SerializeToString()


def _best_first(image: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The rows by image and then by falling score. Most files have the second order already."""
    rows = np.argsort(image, kind="stable")
    rises = (np.diff(scores[rows]) > 0) & (np.diff(image[rows]) == 0)
    return np.lexsort((-scores, image)) if rises.any() else rows


def _corners(boxes: np.ndarray, box_format: str | None, sizes: np.ndarray, notes: list[str]) -> np.ndarray:
    if are_shares(boxes):
        notes.append(
            "No detection has a number much above 1, so they were read as shares of the image's size."
        )
        boxes = boxes * np.tile(sizes[:, ::-1] if box_format == "yxyx" else sizes, 2)
    xyxy = to_corners(boxes, box_format or "xywh")
    # Clipping a box that lies outside the frame leaves some detectors with a negative side.
    np.maximum(xyxy[:, 2:], xyxy[:, :2], out=xyxy[:, 2:])
    return xyxy


def _match_images(
    columns: Columns, dataset: Dataset, both: str, every_row: bool, notes: list[str]
) -> tuple[np.ndarray, bool]:
    """The data set's index of each image of the results, and whether they were matched by file name."""
    by_id = {id_key(id_): number for number, id_ in enumerate(dataset.image_ids)}
    by_stem: dict[Id, list[int]] = defaultdict(list)
    for number, name in enumerate(dataset.image_names):
        by_stem[_stems(name)[0]].append(number)

    def named(name: Id) -> int:
        numbers = next((by_stem[stem] for stem in _stems(str(name)) if stem in by_stem), [])
        return numbers[0] if len(numbers) == 1 else _UNLISTED

    ids = np.array([by_id.get(id_, _UNLISTED) for id_, _ in columns.images], np.int32)
    names = np.array([named(name or id_) for id_, name in columns.images], np.int32)
    # Ultralytics makes an id of a file's stem, which may be another image's id in the labels.
    has_names = all(name for _, name in columns.images)
    gain = np.count_nonzero(names != _UNLISTED) - np.count_nonzero(ids != _UNLISTED)
    by_name = gain > 0 or (gain == 0 and has_names)
    image_of = names if by_name else ids
    unlisted = [repr(columns.images[index][0]) for index in np.flatnonzero(image_of == _UNLISTED)]
    if unlisted and (every_row or not dataset.split or len(unlisted) == len(image_of)):
        within = f" in the split {dataset.split!r} (see --split)" if dataset.split else ""
        raise EdgecalError(
            f"{both} do not belong together: there are detections on the image id {first_few(unlisted)}, "
            f"which the labels do not list{within}, by id or by a file name of its own."
        )
    if unlisted:
        notes.append(
            f"Left out the detections on images of other splits ({len(unlisted)}): {first_few(unlisted)}."
        )
    if bare := [dataset.image_names[i] for i in np.setdiff1d(np.arange(len(dataset.image_names)), image_of)]:
        notes.append(f"Labelled images without any detection ({len(bare)}): {first_few(bare)}.")
    return image_of, bool(by_name)


def _stems(name: str) -> list[Id]:
    """As ids, since Ultralytics writes the stem "000042" as 42."""
    return [id_key(stem) for stem in stem_keys((path_parts(name) or ("",))[-1])]
