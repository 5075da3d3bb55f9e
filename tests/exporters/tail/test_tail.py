"""The tail alone, fed made-up scores and boxes, against plain NMS and the NumPy tables."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, iou, plain_detections

from edgecal.exporters.graph.builder import Builder
from edgecal.exporters.graph.editing import runner
from edgecal.exporters.sources.layouts import BOXES, SCORES, Grid
from edgecal.exporters.tail.candidates import from_outputs
from edgecal.exporters.tail.context import FEATURES
from edgecal.exporters.tail.outputs import add_tail
from edgecal.runtime.calibration.table_inputs import lowest_useful_logit, table_inputs
from edgecal.runtime.calibration.tables import Curve, Surface, Tables, sigmoid
from edgecal.runtime.formats.identity import Budget, Identity
from edgecal.runtime.formats.targets import PROFILES

BUDGET, ANCHORS = Budget(candidates=96, survivors=40), 84
TARGETS = pytest.mark.parametrize("target", ["cpu", "tensorrt"])
seeds, class_counts = st.integers(0, 2**31), st.sampled_from([1, 3, 45])


@cache
def tail(target, classes, rounds=96):
    graph = Builder()
    graph.input(SCORES, (ANCHORS, classes))
    graph.input(BOXES, (ANCHORS, 4))
    found = from_outputs(graph, Grid((64, 64), (8, 16, 32)), classes, BUDGET)
    add_tail(
        graph, found, Identity("", ("x",) * classes, (64, 64), budget=BUDGET), PROFILES[target], rounds, True
    )
    return runner(graph.model())


def feeds(scores, boxes, tables=None, threshold=0.0, content=(-99, -99, 999, 999)):
    classes = scores.shape[1]
    values = {SCORES: scores, BOXES: boxes, "content": content, "thresholds": np.full(classes, threshold)}
    values |= {"cutoff": [-1e4], "nms_start": np.ones((1, BUDGET.candidates))}
    return table_inputs(tables or Tables(), classes, FEATURES) | {
        k: np.asarray(v, np.float32) for k, v in values.items()
    }


def crowd(seed, classes, ties=False, share=0.5):
    random = np.random.default_rng(seed)
    corner = random.uniform(0, 60, (6, 2))[random.integers(6, size=ANCHORS)] + random.normal(
        0, 2, (ANCHORS, 2)
    )
    scores = random.random((ANCHORS, classes)) ** 4 * (random.random((ANCHORS, classes)) < share)
    boxes = np.hstack([corner, corner + random.uniform(18, 24, (ANCHORS, 2))])
    return np.float32(scores.round(1) * 0.9 if ties else scores), np.float32(boxes)


def random_tables(seed, classes):
    random = np.random.default_rng(seed)
    in_logit = bool(random.integers(2))

    def curve(low, high, bottom, top):
        x = np.unique(random.uniform(low, high, random.integers(1, 17)).round(1 if high > 1 else 2))
        return Curve(tuple(x.tolist()), tuple(random.uniform(bottom, top, len(x)).tolist()))

    def surface():
        # Boxes fall on both sides of these sizes.
        sizes = np.unique(random.uniform(0.15, 0.4, random.integers(1, 7)).round(2)).tolist()
        return Surface(
            tuple(sizes), tuple(curve(-6, 3, -4, 3) if in_logit else curve(0, 1, 0, 1) for _ in sizes)
        )

    return Tables(
        random.uniform(0.4, 2),
        "logit" if in_logit else "probability",
        bool(random.integers(2)),
        surface(),
        {index: surface() for index in range(0, classes, 2)},
        {name: curve(0, 2, -0.3, 0.3) for name in FEATURES if random.integers(2)},
    )


@TARGETS
@given(seeds, class_counts, st.booleans(), st.sampled_from([0, 0.02, 0.5, 1]))
def test_identity_tables_give_plain_greedy_nms(target, seed, classes, ties, share):
    scores, boxes = crowd(seed, classes, ties, share)
    outputs = tail(target, classes)(feeds(scores, boxes))
    rows, count = outputs["detections"][0], outputs["count"][0]
    assert_same(rows[:count, :6], plain_detections(scores, boxes, BUDGET))
    assert not rows[count:].any() and (np.diff(rows[:, 4]) <= 1e-7).all()


@TARGETS
@given(seeds, class_counts, st.sampled_from([(10, 0, 54, 64), (0, 14, 64, 50)]))
def test_graph_and_numpy_tables_agree(target, seed, classes, content):
    tables = random_tables(seed, classes)
    outputs = tail(target, classes)(feeds(*crowd(seed, classes), tables, content=content))
    count = outputs["count"][0]
    raw = outputs["survivors"][0, :count]
    assert np.allclose(raw[:, 6], np.sqrt((raw[:, 2:4] - raw[:, :2]).prod(axis=1)) / 64, atol=1e-6)
    logits = tables.logits(
        raw[:, 5], raw[:, 4].astype(int), raw[:, 6], dict(zip(FEATURES, raw[:, 7:].T, strict=True))
    )
    assert np.abs(np.sort(sigmoid(logits)) - np.sort(outputs["detections"][0, :count, 4])).max() < 1e-5


@given(seeds, class_counts, st.floats(0.01, 0.99), st.floats(0.5, 1.5), st.floats(-1, 1))
def test_the_cutoff_changes_no_result(seed, classes, threshold, slope, offset):
    tables = (
        random_tables(seed, classes) if seed % 2 else Tables(context=random_tables(seed, classes).context)
    )
    values = feeds(*crowd(seed, classes), tables, threshold) | {"residual": np.float32([slope, offset])}
    whole = tail("cpu", classes)(values)
    cut = tail("cpu", classes)(values | {"cutoff": np.float32([lowest_useful_logit(values)])})
    assert np.allclose(whole["detections"], cut["detections"], atol=1e-6)
    assert np.array_equal(whole["logits"], cut["logits"])


def test_the_cutoff_is_tight_for_identity_tables():
    assert lowest_useful_logit(feeds(*crowd(0, 3), threshold=0.5)) == pytest.approx(0, abs=0.03)


@TARGETS
@given(seeds)
def test_features_follow_their_definitions(target, seed):
    scores, boxes = crowd(seed, 3, share=0.3)
    outputs = tail(target, 3)(feeds(scores, boxes))
    rows = outputs["survivors"][0, : outputs["count"][0]].astype(float)
    for place, (*box, class_id, logit) in enumerate(rows[:, :6]):
        score, area = sigmoid(logit), (box[2] - box[0]) * (box[3] - box[1])
        peers = [row for row in rows[:place] if row[4] == class_id]
        shared = [iou(box, r) * (area + (r[2] - r[0]) * (r[3] - r[1])) / (1 + iou(box, r)) for r in peers]
        own = scores[:, int(class_id)]
        under = [(s, iou(box, b)) for s, b in zip(own, boxes, strict=True) if 0.001 < s < score * 0.99999]
        under = np.array([pair for pair in under if pair[1] > 0.7]).reshape(-1, 2)
        best = scores[np.abs(boxes - box).sum(axis=1).argmin()].max()
        expected = [
            max((iou(box, row) for row in peers), default=0),
            max((x / area * sigmoid(row[5]) for x, row in zip(shared, peers, strict=True)), default=0),
            np.log1p(min(len(peers), 6)),
            max((iou(box, row) * sigmoid(row[5]) for row in rows[:place] if row[4] != class_id), default=0),
            np.log1p(under[:, 0].sum() / score),
            under[:, 0] @ under[:, 1] / (under[:, 0].sum() or 1),
            np.log(best / (1 - best)) - logit,
        ]
        assert rows[place, 7:] == pytest.approx(expected, abs=1e-3)


def test_a_long_chain_is_flagged_until_it_settles():
    left = np.arange(ANCHORS)[:, None] * 3.0
    boxes, scores = left * [1, 0, 1, 0] + [0, 0, 24, 24], np.linspace(0.9, 0.1, ANCHORS)[:, None]
    values, runs = feeds(scores, boxes), 0
    while not (outputs := tail("tensorrt", 1, rounds=8)(values))["settled"][0]:
        values["nms_start"], runs = outputs["nms_state"], runs + 1
    assert runs > 5
    assert_same(outputs["detections"][0, : outputs["count"][0], :6], plain_detections(scores, boxes, BUDGET))
