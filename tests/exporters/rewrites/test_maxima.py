import numpy as np
import pytest

from edgecal.exporters.graph.builder import Builder
from edgecal.exporters.graph.editing import runner
from edgecal.exporters.rewrites.maxima import best_logits


@pytest.mark.parametrize(("classes", "decay"), [(20, 0.8), (600, 0.8), (600, 1.0), (600, 0.0)])
@pytest.mark.parametrize("share_above", [0.0, 0.05, 1.0])
def test_the_bound_never_hides_a_logit_above_the_floor(classes, decay, share_above):
    random, count, channels = np.random.default_rng(0), 900, 24
    weights = random.normal(size=(channels, classes)) * decay ** np.arange(channels)[:, None]
    bias, rows = random.normal(size=classes), random.standard_normal((count, channels), np.float32) + 1
    expected = (rows @ weights + bias).max(axis=1)
    floor = float(np.quantile(expected, 1 - share_above))
    graph = Builder()
    graph.output("best", best_logits(graph.input("rows", rows.shape), weights, bias, count, floor), None)
    found, above = runner(graph.model())({"rows": rows})["best"], expected > floor
    np.testing.assert_allclose(found[above], expected[above], atol=1e-4)
    assert (found[~above] <= floor + 1e-4).all()
    if classes == 600 and decay == 0.8 and share_above < 1:
        assert np.mean(found > expected + 1e-3) > 0.5, "most rows should keep their bound"
