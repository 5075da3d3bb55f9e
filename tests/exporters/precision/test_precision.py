"""Small networks with planted weaknesses, at each precision and for each target."""

import numpy as np
import pytest

from edgecal.exporters.graph.builder import Builder
from edgecal.exporters.graph.editing import Index, runner
from edgecal.exporters.precision.int8 import choose_layers
from edgecal.exporters.precision.judge import Judge
from edgecal.exporters.precision.network import Trial, at_precision
from edgecal.exporters.precision.qdq import Quantiser
from edgecal.exporters.sources.layouts import BOXES, SCORES
from edgecal.runtime.formats.spec import IMAGE, TEXT
from edgecal.runtime.formats.targets import PROFILES

SIDE, WIDTH, CLASSES = 12, 16, 3
FRAMES = list(np.random.default_rng(1).integers(0, 256, (8, 1, SIDE, SIDE, 3), np.uint8))
PROMPTS = {TEXT: np.random.default_rng(2).standard_normal((CLASSES, WIDTH), np.float32)}
every_target = pytest.mark.parametrize("profile", PROFILES.values(), ids=PROFILES)


def finished(graph, logits):
    graph.output(SCORES, logits.op("Sigmoid"), None)
    graph.output(BOXES, logits.slice(0, 1, axis=1) + np.array([0.0, 0, 50, 50]), None)
    return graph.model()


def convolutional(fragile=(), shift=0.0):
    """Five layers. A fragile one's input has a channel so large that a shared range hides the others."""
    graph, random = Builder(), np.random.default_rng(0)
    x = graph.input(IMAGE, (1, SIDE, SIDE, 3), np.uint8).transpose(0, 3, 1, 2).cast() / 128.0 - 1.0
    for number, (inputs, outputs) in enumerate([(3, WIDTH), *3 * [(WIDTH, WIDTH)], (WIDTH, CLASSES)]):
        gains = np.ones((1, inputs, 1, 1))
        gains[0, 0] = 2000 if number in fragile else 1
        weights = 2 * random.normal(size=(outputs, inputs, 3, 3)) / np.sqrt(9 * inputs) / gains
        logits = (x * gains).op("Conv", weights, random.normal(size=outputs) / 9, pads=[1, 1, 1, 1])
        x = logits * logits.op("Sigmoid")
    return finished(graph, logits.reshape(CLASSES, -1).transpose(1, 0) + shift)


def transformer():
    """With the large channels that transformers have, and with live prompts before its last layer."""
    graph, random = Builder(), np.random.default_rng(0)

    def linear(x, inputs, outputs, gains=1.0):
        weights = random.normal(size=(outputs, inputs)) / np.sqrt(inputs) / gains
        return x.op("Gemm", weights.T, random.normal(size=outputs) / 9)

    gains = np.where(np.arange(WIDTH) == 0, 200.0, 1.0)
    x = linear(
        graph.input(IMAGE, (1, SIDE, SIDE, 3), np.uint8).cast().reshape(-1, 12) / 128.0 - 1.0, 12, WIDTH
    )
    hidden = linear(x.op("LayerNormalization", gains, np.zeros(WIDTH)), WIDTH, 2 * WIDTH, gains)
    x = x + linear(hidden * hidden.op("Sigmoid"), 2 * WIDTH, WIDTH)
    guide = linear(graph.input(TEXT, (CLASSES, WIDTH)), WIDTH, WIDTH).transpose(1, 0)
    return finished(graph, linear(x @ guide / 4.0, CLASSES, CLASSES))


def lowered(model, precision, profile, tolerance=None):
    trial = Trial([SCORES, BOXES], lambda x: x, FRAMES, PROMPTS, tolerance)
    return at_precision(model, precision, profile, trial).model


def integer_layers(model, op_type):
    index = Index(model)
    layers = [node for node in index.nodes if node.op_type == op_type and index.ancestors([node.input[0]])]
    return [bool(index.made_by(node.input[1], "DequantizeLinear")) for node in layers]


def score_gap(model, exact):
    """On a frame that gave no ranges."""
    feeds = {IMAGE: np.random.default_rng(3).integers(0, 256, FRAMES[0].shape, np.uint8), **PROMPTS}
    return np.abs(runner(model)(feeds)[SCORES] - runner(exact)(feeds)[SCORES]).mean()


@every_target
@pytest.mark.parametrize("fragile", [(), (1,), (3,)])
def test_int8_leaves_exactly_the_fragile_layers_in_float(profile, fragile, caplog):
    model = lowered(convolutional(fragile), "int8", profile)
    assert integer_layers(model, "Conv") == [number not in fragile for number in range(5)]
    assert score_gap(model, convolutional(fragile)) < 0.02
    assert not caplog.records


def test_int8_keeps_its_tolerance_and_says_when_that_leaves_little_gain(caplog):
    exact = convolutional(fragile=(1, 2, 3))
    assert score_gap(lowered(exact, "int8", PROFILES["cpu"]), exact) < 0.02
    assert "of the network's work runs in INT8" in caplog.text
    assert all(integer_layers(lowered(exact, "int8", PROFILES["cpu"], tolerance=np.inf), "Conv"))


def test_int8_says_when_the_images_show_nothing_to_judge_by(caplog):
    lowered(convolutional(shift=-30.0), "int8", PROFILES["cpu"])
    assert "could not be checked" in caplog.text


def test_layers_go_by_their_harm_for_their_work():
    work = {"large": 100.0, "small": 1.0, "harmless": 1.0}
    harm = {"large": 0.8, "small": 0.5, "harmless": 0.0}
    assert choose_layers(work, lambda names: sum(map(harm.get, names)), lambda: harm, 0.9) == [
        "harmless",
        "large",
    ]
    assert choose_layers(work, lambda names: float(len(names)), lambda: harm, 0.9) == []


@every_target
def test_a_layer_tried_from_cached_tensors_has_the_error_of_a_whole_run(profile):
    model, frames = convolutional(fragile=(2,)), [{IMAGE: frame} for frame in FRAMES[:2]]
    judge = Judge(Quantiser(model, frames, profile), model, frames)
    for name, alone in judge.errors_alone().items():
        assert alone / (1 + judge.score_mass) == pytest.approx(judge.error([name]), rel=0.05)


@every_target
def test_a_transformer_with_large_channels_and_live_prompts_runs_at_every_precision(profile):
    exact = transformer()
    quantised = lowered(exact, "int8", profile)
    assert integer_layers(quantised, "Gemm") == [True, True, True, True]
    assert score_gap(quantised, exact) < 0.01
    assert score_gap(lowered(exact, "fp16", profile), exact) < 0.002
