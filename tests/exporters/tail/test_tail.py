"""The tail alone, against plain NMS and the NumPy tables."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up import BUDGET, FRAME, SIDE, MadeUp
from msgspec.structs import replace
from support import as_rows, assert_same, iou, plain_detections

from edgecal.exporters.tail.context import FEATURES, GRAPH_FEATURES
from edgecal.runtime import EdgecalError
from edgecal.runtime.calibration.table_inputs import lowest_useful_logit, table_inputs
from edgecal.runtime.calibration.tables import Curve, Surface, Tables, sigmoid

ANCHORS, UNLIMITED = 84, replace(BUDGET, candidates=3840)
TARGETS = pytest.mark.parametrize("target", ["cpu", "tensorrt"])
seeds, class_counts = st.integers(0, 2**31), st.sampled_from([1, 3, 45])


def crowd(seed, classes, ties=False, share=0.5):
    random = np.random.default_rng(seed)
    corner = random.uniform(10, 200, (6, 2))[random.integers(6, size=ANCHORS)] + random.normal(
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
        sizes = np.unique(random.uniform(0.07, 0.1, random.integers(1, 7)).round(3)).tolist()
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
        random.uniform(0, 1),
    )


@TARGETS
@given(seeds, class_counts, st.sampled_from([0, 0.02, 0.5, 1]))
def test_identity_tables_give_plain_greedy_nms(target, seed, classes, share):
    scores, boxes = crowd(seed, classes, share=share)
    found = MadeUp(target, scores, boxes).detector()(FRAME, 0)
    assert_same(as_rows(found), plain_detections(scores, boxes, UNLIMITED))
    assert (np.diff(found.confidence) <= 1e-7).all()


@given(seeds, class_counts)
def test_on_a_cpu_ties_go_to_the_lower_anchor_and_class(seed, classes):
    scores, boxes = crowd(seed, classes, ties=True)
    found = MadeUp("cpu", scores, boxes).detector()(FRAME, 0)
    assert_same(as_rows(found), plain_detections(scores, boxes, UNLIMITED))


@given(seeds)
def test_on_tensorrt_tied_boxes_are_each_kept_or_suppressed(seed):
    scores, boxes = crowd(seed, 3, ties=True, share=1)
    budget = replace(BUDGET, survivors=89)
    found = MadeUp("tensorrt", scores, boxes, budget=budget).detector()(FRAME, 0)
    for anchor, class_id in np.argwhere(scores > found.confidence.min() + 0.01):
        ahead = found[(found.class_id == class_id) & (found.confidence > scores[anchor, class_id] - 0.01)]
        overlaps = sorted(iou(boxes[anchor], box) for box in ahead.xyxy)
        assert overlaps[-1] > 0.7


@TARGETS
@given(seeds, class_counts, st.sampled_from([(SIDE, SIDE), (SIDE, 180), (160, SIDE)]))
def test_graph_and_numpy_tables_agree(target, seed, classes, shape):
    tables, frame = random_tables(seed, classes), FRAME[: shape[0], : shape[1]]
    detector = MadeUp(target, *crowd(seed, classes), tables).detector()
    raw = detector.observe(frame).survivors
    assert np.allclose(raw.size, np.sqrt((raw.xyxy[:, 2:] - raw.xyxy[:, :2]).prod(axis=1)) / SIDE, atol=1e-5)
    expected = sigmoid(tables.logits(raw.logit, raw.class_id, raw.size, raw.context))
    assert np.abs(np.sort(expected) - np.sort(detector(frame, 0).confidence)).max() < 1e-5


@TARGETS
@given(seeds, class_counts, st.floats(0.01, 0.99))
def test_the_threshold_only_removes_rows(target, seed, classes, threshold):
    tables = random_tables(seed, classes)
    detector = MadeUp(
        target,
        *crowd(seed, classes),
        tables if seed % 2 else Tables(context=tables.context, context_limit=0.3),
    ).detector()
    everything = detector(FRAME, 0)
    assert_same(as_rows(detector(FRAME, threshold)), as_rows(everything[everything.confidence >= threshold]))


@given(seeds, class_counts, st.floats(0.01, 0.99), st.floats(0.5, 1.5), st.floats(-1, 1))
def test_no_box_under_the_lowest_useful_logit_can_pass(seed, classes, threshold, slope, offset):
    random, tables = np.random.default_rng(seed), random_tables(seed, classes)
    tables = tables if seed % 2 else Tables(context=tables.context, context_limit=0.3)
    inputs = table_inputs(tables, classes, FEATURES) | {"residual": np.float32([slope, offset])}
    inputs["thresholds"] = np.full(classes, threshold, np.float32)
    for zeros in ([], [0, 1]):
        context = {name: random.uniform(0, 2, 2000) * (i not in zeros) for i, name in enumerate(FEATURES)}
        raw = random.uniform(-12, 6, 2000)
        logits = tables.logits(
            raw, random.integers(classes, size=2000), random.uniform(0, 0.2, 2000), context
        )
        assert (raw[sigmoid(logits * slope + offset) >= threshold] > lowest_useful_logit(inputs, zeros)).all()


def test_the_lowest_useful_logit_is_tight_for_identity_tables():
    inputs = table_inputs(Tables(), 3, FEATURES) | {"thresholds": np.full(3, 0.5, np.float32)}
    assert lowest_useful_logit(inputs) == pytest.approx(0, abs=0.03)


@TARGETS
@given(seeds, st.sampled_from([0.3, 1]))
def test_features_of_the_suppressed_follow_their_definitions(target, seed, share):
    scores, boxes = crowd(seed, 3, share=share)
    found = MadeUp(target, scores, boxes).detector().observe(FRAME).survivors
    last_in_budget = np.sort(scores, axis=None)[-BUDGET.candidates] * 0.99999
    filled_by_the_budget = len(plain_detections(scores, boxes, BUDGET)) == BUDGET.survivors
    weakest = max(last_in_budget if filled_by_the_budget else min(last_in_budget, 0.02), 0.001)
    for place, (box, class_id, logit) in enumerate(zip(found.xyxy, found.class_id, found.logit, strict=True)):
        score, own = sigmoid(logit), scores[:, class_id]
        under = [(s, iou(box, b)) for s, b in zip(own, boxes, strict=True) if weakest < s < score * 0.99999]
        under = np.array([pair for pair in under if pair[1] > 0.7]).reshape(-1, 2)
        best = scores[np.abs(boxes - box).sum(axis=1).argmin()].max()
        expected = [
            np.log1p(under[:, 0].sum() / score),
            under[:, 0] @ under[:, 1] / (under[:, 0].sum() or 1),
            np.log(best / (1 - best)) - logit,
        ]
        assert [found.context[name][place] for name in GRAPH_FEATURES] == pytest.approx(expected, abs=2e-3)


def chain():
    left = np.arange(60)[:, None] * 3.0
    return np.linspace(0.9, 0.1, 60)[:, None], left * [1, 0, 1, 0] + [0, 0, 24, 24]


def test_a_long_chain_is_run_again_until_it_settles():
    backend = MadeUp("tensorrt", *chain(), rounds=8)
    found = backend.detector()(FRAME, 0)
    assert backend.runs > 5 and not found.truncated
    assert_same(as_rows(found), plain_detections(*chain(), BUDGET))
    assert MadeUp("tensorrt", *chain(), rounds=8, frozen_at=0.05).detector()(FRAME).truncated


def people(count, each=12):
    """Apart from each other, with `each` candidates; every one of a person's outranks the next person's."""
    random = np.random.default_rng(0)
    corner = np.repeat(np.indices((15, 15)).reshape(2, -1).T[:count] * 16.0 + 4, each, axis=0)
    boxes = np.hstack([corner, corner + 12]) + random.uniform(-0.3, 0.3, (count * each, 4))
    return np.linspace(0.95, 0.3, count * each)[:, None], boxes


@TARGETS
@pytest.mark.parametrize("each", [12, 60])
def test_a_crowd_loses_no_one_and_scores_as_with_room_for_all(target, each):
    tables = Tables(context={"suppressed_mass": Curve((0.0, 4.0), (-2.0, 1.0))})
    found = MadeUp(target, *people(36, each), tables).detector()(FRAME, 0.25)
    roomy = MadeUp("cpu", *people(36, each), tables, UNLIMITED).detector()(FRAME, 0.25)
    assert len(found) == 36 and not found.truncated
    assert_same(as_rows(found), as_rows(roomy))


@TARGETS
def test_a_weak_box_that_calibration_lifts_is_found_beyond_the_budget(target):
    scores, boxes = people(36)
    lift = Surface((1.0,), (Curve((-9.0, 9.0), (-4.0, 14.0)),))
    backend = MadeUp(target, scores / 60, boxes, Tables(shared=lift))
    assert len(backend.detector()(FRAME, 0.25)) == 36


@TARGETS
def test_a_weak_tail_beyond_the_budget_costs_no_second_run(target):
    scores, boxes = people(36)
    backend = MadeUp(target, np.where(scores > 0.9, scores, scores / 100), boxes)
    found = backend.detector()(FRAME, 0.25)
    assert (len(found), found.truncated, backend.runs) == (3, False, 1)


@TARGETS
@pytest.mark.parametrize("each", [1, 12])
def test_past_the_limit_on_survivors_the_result_says_so(target, each):
    detector = MadeUp(target, *people(60, each)).detector()
    found = detector(FRAME, 0.25)
    assert len(found) == BUDGET.survivors and found.truncated and found[:3].truncated
    assert not detector(FRAME, 0.6).truncated
    assert not MadeUp(target, *people(BUDGET.survivors, each)).detector()(FRAME, 0.25).truncated


def test_a_frozen_graph_goes_on_or_says_that_it_cannot():
    on_cpu, on_gpu = (MadeUp(x, *people(36), frozen_at=0.25).detector()(FRAME) for x in ("cpu", "tensorrt"))
    assert len(on_cpu) == 36 and not on_cpu.truncated
    assert len(on_gpu) < 36 and on_gpu.truncated


@TARGETS
def test_a_nan_score_is_an_error(target):
    scores, boxes = crowd(0, 3)
    scores[5] = np.nan
    with pytest.raises(EdgecalError, match="NaN"):
        MadeUp(target, scores, boxes).detector()(FRAME)
