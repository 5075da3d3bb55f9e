"""The context features against their definitions, written out box by box."""

import numpy as np
import pytest

from edgecal.exporters.tail.context import FRAME_FLOOR, LEADING_SURVIVORS, SURVIVOR_FEATURES
from edgecal.runtime.calibration.tables import logit
from edgecal.sdk.runs.results import with_features

FRAME = np.array([500, 300])


def scene(count: int, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    random = np.random.default_rng(seed)
    corner = random.uniform(0, 0.6, (count, 2)) * FRAME
    boxes = np.hstack([corner, corner + random.uniform(0.05, 0.4, (count, 2)) * FRAME])
    return boxes, random.integers(3, size=count), np.sort(random.uniform(0.03, 0.99, count) ** 2)[::-1]


def computed(boxes, classes, scores, frame=FRAME) -> dict[str, np.ndarray]:
    image = np.zeros(len(boxes), np.int32)
    return with_features(image, classes.astype(np.int32), boxes, logit(scores), frame[None]).context


def by_definition(boxes, classes, scores, i) -> dict[str, float]:
    sides = boxes[:, 2:] - boxes[:, :2]
    area, place = sides.prod(axis=1), np.arange(len(boxes))
    inside = np.minimum(boxes[:, 2:], boxes[i, 2:]) - np.maximum(boxes[:, :2], boxes[i, :2])
    shared = np.maximum(inside, 0).prod(axis=1)
    iou = shared / (area + area[i] - shared)
    common = np.minimum(sides, sides[i]).prod(axis=1)
    own = classes == classes[i]
    ahead, rivals_ahead = own & (place < i), ~own & (place < i)
    weight = np.where((scores > FRAME_FLOOR) & (place < LEADING_SURVIVORS), scores - FRAME_FLOOR, 0)
    peer_weight = weight * (own & (place != i))
    larger_by = np.log(area[i] / area) / 2
    return {
        "overlap": iou[ahead].max(initial=0),
        "cover": (shared * scores)[ahead].max(initial=0) / area[i],
        "class_rank": np.log1p(min(ahead.sum(), 6)),
        "rival_overlap": (iou * scores)[rivals_ahead].max(initial=0),
        "class_best": np.log(scores[own].max()),
        "overlap_mass": np.log1p(4 * (scores * iou**2)[ahead].sum()),
        "class_mass": np.log1p(4 * peer_weight.sum()),
        "enclosed_mass": np.log1p(4 * peer_weight @ (shared / area)),
        "rival_mass": np.log1p((weight * iou**2)[~own].sum() / scores[i]),
        "frame_mass": np.log1p(weight.sum()),
        "likeness": peer_weight @ (common / (area + area[i] - common)) / (peer_weight.sum() + 0.05),
        "size_in_class": peer_weight @ larger_by / (peer_weight.sum() + 0.05),
        "size_in_frame": weight @ larger_by / (weight.sum() + 0.05),
        "off_centre": np.hypot(*((boxes[i, :2] + boxes[i, 2:]) / 2 / FRAME - 0.5)),
    }


@pytest.mark.parametrize("count", [1, 12, 120])
def test_features_equal_their_definitions(count):
    found = scene(count, seed=count)
    features, expected = computed(*found), [by_definition(*found, i) for i in range(count)]
    assert set(features) == set(SURVIVOR_FEATURES)
    for name, values in features.items():
        np.testing.assert_allclose(values, [row[name] for row in expected], atol=2e-4, err_msg=name)


def test_skipping_survivors_under_the_frame_floor_changes_no_other_feature():
    boxes, classes, scores = scene(50, seed=1)
    kept = scores >= FRAME_FLOOR
    assert 0 < kept.sum() < len(kept)
    everything = computed(boxes, classes, scores)
    for name, values in computed(boxes[kept], classes[kept], scores[kept]).items():
        np.testing.assert_allclose(values, everything[name][kept], atol=1e-5, err_msg=name)


def test_features_do_not_depend_on_the_resolution():
    boxes, classes, scores = scene(30, seed=2)
    small = computed(boxes, classes, scores)
    for name, values in computed(8 * boxes, classes, scores, 8 * FRAME).items():
        np.testing.assert_allclose(values, small[name], atol=1e-5, err_msg=name)


def test_a_flat_box_spoils_no_feature():
    boxes, classes, scores = scene(10, seed=3)
    boxes[0, 2:] = boxes[0, :2]
    assert all(np.isfinite(values).all() for values in computed(boxes, classes, scores).values())
