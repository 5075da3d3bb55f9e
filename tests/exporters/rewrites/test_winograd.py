import numpy as np
import pytest

from edgecal.exporters.graph.builder import Builder, Value
from edgecal.exporters.graph.editing import Index, runner
from edgecal.exporters.rewrites.winograd import winograd_convolutions
from edgecal.exporters.rewrites.winograd_tiles import tiled_convolutions


def convolved(x: Value, inputs: int, outputs: int, side: int = 3, **settings) -> Value:
    random = np.random.default_rng(len(x.graph.nodes))
    weights = random.normal(size=(outputs, inputs, side, side)) / np.sqrt(inputs) / side
    x = x.op("Conv", weights, random.normal(size=outputs), **{"pads": [side // 2] * 4} | settings)
    return x * x.op("Sigmoid")


def network(batch: int, height: int, width: int):
    """Every way into and out of the phases: shortcut, join, both strides, pooling and upsampling."""
    graph = Builder()
    first = convolved(graph.input("x", (batch, 8, height, width)), 8, 48, 1)
    fine = convolved(graph.concat([first, first + convolved(first, 48, 48)], 1), 96, 48, 1)
    coarse = convolved(convolved(fine, 48, 48, strides=[2, 2]), 48, 56)
    pooled = coarse.op("MaxPool", kernel_shape=[3, 3], pads=[1, 1, 1, 1])
    raised = pooled.op("Resize", None, [1.0, 1.0, 2.0, 2.0], mode="nearest")
    graph.output("fine", convolved(graph.concat([raised, fine], 1), 104, 48), None)
    graph.output("coarse", coarse, None)
    return graph.model()


def kernels(model) -> list[tuple[int, ...]]:
    index = Index(model)
    return [index.constant(node.input[1]).shape[2:] for node in index.nodes if node.op_type == "Conv"]


@pytest.mark.parametrize(
    ("shape", "left_as_they_are"), [((1, 16, 10), 0), ((2, 8, 2), 0), ((1, 4, 6), 1), ((1, 6, 8), 4)]
)
def test_winograd_gives_the_direct_result_wherever_the_height_allows_it(shape, left_as_they_are):
    direct = network(*shape)
    rewritten = winograd_convolutions(direct, any_size=True)
    feeds = {"x": np.random.default_rng(0).standard_normal((shape[0], 8, *shape[1:]), np.float32)}
    expected = runner(direct, optimise=False)(feeds)
    for optimise in (False, True):
        for name, found in runner(rewritten, optimise)(feeds).items():
            np.testing.assert_allclose(found, expected[name], atol=2e-5)
    assert kernels(rewritten).count((3, 3)) == left_as_they_are


@pytest.mark.parametrize(
    ("channels", "settings"),
    [(16, {}), (48, {"pads": [0, 0, 2, 2]}), (48, {"dilations": [2, 2]}), (48, {"strides": [1, 2]})],
)
def test_narrow_and_unusual_convolutions_are_left_alone(channels, settings):
    graph = Builder()
    graph.output("y", convolved(graph.input("x", (1, channels, 8, 8)), channels, channels, **settings), None)
    assert kernels(winograd_convolutions(graph.model(), any_size=True)) == [(3, 3)]


@pytest.mark.parametrize(("shape", "left_as_they_are"), [((16, 8), 1), ((4, 12), 2), ((8, 6), 4)])
def test_tiles_give_the_direct_result_wherever_both_sides_allow_them(shape, left_as_they_are):
    direct = network(1, *shape)
    rewritten = tiled_convolutions(direct, any_size=True)
    feeds = {"x": np.random.default_rng(0).standard_normal((1, 8, *shape), np.float32)}
    expected = runner(direct, optimise=False)(feeds)
    for name, found in runner(rewritten)(feeds).items():
        np.testing.assert_allclose(found, expected[name], atol=1e-4)
    assert kernels(rewritten).count((3, 3)) == left_as_they_are


def test_tiles_pass_from_layer_to_layer():
    graph = Builder()
    graph.output("y", convolved(convolved(graph.input("x", (1, 48, 8, 12)), 48, 48), 48, 48), None)
    feeds = {"x": np.random.default_rng(0).standard_normal((1, 48, 8, 12), np.float32)}
    found = runner(tiled_convolutions(graph.model(), any_size=True))(feeds)["y"]
    np.testing.assert_allclose(found, runner(graph.model())(feeds)["y"], atol=1e-4)


@pytest.mark.parametrize("rewrite", [winograd_convolutions, tiled_convolutions])
def test_small_layers_are_left_alone(rewrite):
    assert kernels(rewrite(network(1, 16, 8))) == kernels(network(1, 16, 8))
