"""Grouping near-duplicate frames into scenes: the independent units of folds, intervals and guarantees.

Two frames show one scene if they look alike and hold the same objects. The look alone would not do,
since every frame of a fixed camera has it. Where a run has no thumbnails, the pattern of the weak
detections stands in for the look. The work grows in proportion to the number of images.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from edgecal.runtime.calibration.tables import sigmoid
from edgecal.runtime.formats.run import Run

# A layout sums a frame's best boxes as random waves, whose dot product is a Gaussian likeness of boxes.
_BOXES, _WAVES = 24, 256
_CENTRE_SPREAD, _LOG_SIDE_SPREAD = 0.08, 0.25
_IMAGES_PER_PIECE = 1024

# Bars on likeness, where 1 is identical. Each pair is for any two frames, then for neighbours in a video.
_THUMBNAIL_BARS, _PATTERN_BARS = (0.92, 0.75), (0.72, 0.42)
_SAME_OBJECTS, _SAME_OBJECTS_IN_VIDEO = 0.7, 0.45
# Neighbours are this many frames apart at most, so that one blurred frame breaks no chain.
_VIDEO_STEPS = 3
# They must also lie this far from the set's usual likeness, on the way to identical.
_ABOVE_USUAL = 0.45
# Frames without objects go by their look alone.
_SAME_EMPTY_VIEW = 0.97
# Continuous footage links up from end to end, so a long chain is cut where its objects have changed.
_LONG_CHAIN, _CHANGED_OBJECTS, _RECENT_SCENES = 40, 0.3, 32
# Sorting by random hyperplanes puts like frames into one block; each round is another chance.
_BLOCK, _HASH_BITS, _ROUNDS = 256, 24, 8


@dataclass(frozen=True)
class _Descriptors:
    """One row per image. The dot product of two rows is a likeness."""

    look: np.ndarray
    objects: np.ndarray
    empty: np.ndarray
    group: np.ndarray
    """Frames of different groups are never one scene."""
    bars: tuple[float, float]


def scene_index(run: Run) -> np.ndarray:
    """Each image's scene, numbered from 0 in order of first appearance."""
    count = len(run.image_names)
    if count < 2:
        return np.zeros(count, np.int32)
    seen, order = _describe(run), _name_order(run.image_names)
    scene = np.arange(count)
    for step in range(1, min(_VIDEO_STEPS + 1, count)):
        scene = _joined(scene, *_video_links(seen, order, step))
    for rows in _candidate_orders(seen):
        scene = _joined(scene, *_links_in_blocks(seen, rows, scene))
    _, first, scene = np.unique(_cut_chains(scene, seen, order), return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[scene].astype(np.int32)


def _describe(run: Run) -> _Descriptors:
    pattern, objects = _layouts(run)
    empty = np.linalg.norm(objects, axis=1) < 0.1
    objects = _scaled(objects, 0.003)
    if run.thumbnails is not None:
        one_group = np.zeros(len(empty), int)
        return _Descriptors(run.thumbnails.astype(np.float32), objects, empty, one_group, _THUMBNAIL_BARS)
    frame_size = run.image_sizes.astype(np.int64) @ [1 << 32, 1]
    # One or two boxes coincide by chance, so the added term keeps so bare a pattern under the higher bar.
    return _Descriptors(_scaled(pattern, 0.7), objects, empty, frame_size, _PATTERN_BARS)


def _scaled(rows: np.ndarray, added: float) -> np.ndarray:
    return rows / np.sqrt((rows**2).sum(axis=1, keepdims=True) + np.float32(added))


def _layouts(run: Run) -> np.ndarray:
    """Each image's layout twice: with its weak boxes counting almost fully, and with boxes by their score."""
    found, count, random = run.survivors, len(run.image_names), np.random.default_rng(0)
    spreads = np.repeat([_CENTRE_SPREAD, _LOG_SIDE_SPREAD], 2)[:, None]
    waves = (random.normal(size=(4, _WAVES)) / spreads).astype(np.float32)
    phases = random.uniform(0, 2 * np.pi, (len(run.info.class_names), _WAVES)).astype(np.float32)
    starts = np.searchsorted(found.image, np.arange(count + 1))
    layouts = np.zeros((2, count, _WAVES), np.float32)
    for first in range(0, count if len(found) else 0, _IMAGES_PER_PIECE):
        images = np.arange(first, min(first + _IMAGES_PER_PIECE, count))
        rows = starts[images, None] + np.arange(_BOXES)
        in_use = rows < starts[images + 1, None]
        rows = np.where(in_use, rows, 0)
        boxes = found.xyxy[rows] / np.tile(np.maximum(run.image_sizes[images], 1), 2)[:, None]
        sides = np.maximum(boxes[..., 2:] - boxes[..., :2], 1e-3)
        shapes = np.concatenate([boxes[..., :2] + sides / 2, np.log(sides)], axis=-1).astype(np.float32)
        values = np.cos(shapes @ waves + phases[found.class_id[rows]])
        score = np.where(in_use, sigmoid(found.logit[rows]), 0).astype(np.float32)
        layouts[:, images] = (np.stack([score**0.25, score], axis=1) @ values).swapaxes(0, 1)
    layouts *= np.sqrt(2 / _WAVES)
    return layouts


def _name_order(names: np.ndarray) -> np.ndarray:
    """The images as a video would play them: frame 9 comes before frame 10."""
    keys = [re.sub(r"\d+", lambda number: number[0].zfill(20), str(name)) for name in names.tolist()]
    return np.array(sorted(range(len(keys)), key=keys.__getitem__))


def _video_links(seen: _Descriptors, order: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
    """Frames `step` apart by name pass a lower bar, if the pair before or after them does too."""
    before, after = order[:-step], order[step:]
    look, objects = (np.einsum("ij,ij->i", x[before], x[after]) for x in (seen.look, seen.objects))
    some = seen.look[order[:: max(len(order) // _BLOCK, 1)]]
    usual = float(np.median(some @ some.T))
    bar = max(seen.bars[1], usual + _ABOVE_USUAL * (1 - usual))
    alike = (look > bar) & (objects > _SAME_OBJECTS_IN_VIDEO) & (seen.group[before] == seen.group[after])
    alike &= np.r_[False, alike[:-1]] | np.r_[alike[1:], False]
    return before[alike], after[alike]


def _candidate_orders(seen: _Descriptors) -> Iterator[np.ndarray]:
    count, random = len(seen.look), np.random.default_rng(0)
    for _ in range(_ROUNDS if count > _BLOCK else 1):
        sides = sum(
            x @ random.standard_normal((x.shape[1], _HASH_BITS), np.float32)
            for x in (seen.look, seen.objects)
        )
        codes = (sides > np.median(sides, axis=0)) @ (1 << np.arange(_HASH_BITS))
        yield np.lexsort((codes, seen.group))


def _links_in_blocks(
    seen: _Descriptors, order: np.ndarray, scene: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The near-duplicates within each block of `order` that `scene` does not join already."""
    links = [np.zeros((2, 0), int)]
    for first in range(0, len(order), _BLOCK):
        rows = order[first : first + _BLOCK]
        look, objects, empty, group = seen.look[rows], seen.objects[rows], seen.empty[rows], seen.group[rows]
        likeness = look @ look.T
        alike = (likeness > seen.bars[0]) & (scene[rows, None] < scene[rows]) & (group[:, None] == group)
        if alike.any():
            same_empty_view = empty[:, None] & empty & (likeness > _SAME_EMPTY_VIEW)
            alike &= (objects @ objects.T > _SAME_OBJECTS) | same_empty_view
            links.append(rows[np.array(np.nonzero(alike))])
    left, right = np.hstack(links)
    return left, right


def _joined(scene: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    graph = sparse.coo_array((np.ones(len(left), bool), (scene[left], scene[right])), shape=(len(scene),) * 2)
    return connected_components(graph.tocsr(), directed=False)[1][scene]


def _cut_chains(scene: np.ndarray, seen: _Descriptors, order: np.ndarray) -> np.ndarray:
    """In a long chain, a frame joins the likest recent scene, or starts one if its objects are new."""
    cut = scene.astype(np.int64)
    founders: dict[int, list[int]] = {}
    in_long_chain = (np.bincount(scene)[scene] > _LONG_CHAIN) & ~seen.empty
    for image in order[in_long_chain[order]].tolist():
        recent = founders.setdefault(int(scene[image]), [])
        likeness = seen.objects[recent] @ seen.objects[image]
        if likeness.max(initial=0) > _CHANGED_OBJECTS:
            cut[image] = cut[recent[likeness.argmax()]]
        else:
            cut[image] = len(scene) + image
            recent[:] = [*recent[1 - _RECENT_SCENES :], image]
    return cut
