import numpy as np
from support import DEMO_MODEL, as_rows, assert_same, frame

from edgecal import sdk
from edgecal.exporters.graph.builder import Builder
from edgecal.exporters.graph.editing import Index, opset_of, rebuild
from edgecal.exporters.rewrites import network
from edgecal.runtime import Detector


def test_a_network_that_winograd_disturbs_gets_direct_convolutions(tmp_path, monkeypatch):
    def disturbed(body):
        first = next(node for node in Index(body).nodes if node.op_type == "Conv")
        graph = Builder("disturbed", opset_of(body))
        return rebuild(body, graph, replace={first.input[0]: _louder(graph, Index(body), first.input[0])})

    sdk.export(DEMO_MODEL, tmp_path / "usual.onnx")
    monkeypatch.setitem(network._WINOGRAD, "columns", disturbed)
    sdk.export(DEMO_MODEL, tmp_path / "direct.onnx")
    found, expected = (Detector(tmp_path / name)(frame()) for name in ("direct.onnx", "usual.onnx"))
    assert len(expected) > 0
    assert_same(as_rows(found), as_rows(expected))


def _louder(graph, index, pixels):
    return (graph.value(index.producer[pixels].input[0]).cast() * np.float32(1.2)).name
