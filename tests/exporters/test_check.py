"""The export's check of itself, and what it may read and replace."""

import cv2
import onnx
import pytest
from msgspec.structs import replace
from support import DEMO_MODEL, frame

from edgecal import sdk
from edgecal.exporters import assemble, check
from edgecal.exporters.graph.builder import Builder
from edgecal.exporters.graph.editing import Index, rebuild, simplify
from edgecal.exporters.options import GraphOptions
from edgecal.exporters.pipeline import build_graph
from edgecal.exporters.sources.from_graph import read_graph
from edgecal.exporters.sources.layouts import BOXES, Grid
from edgecal.runtime import Calibrator, EdgecalError
from edgecal.sdk.demo.scenes import CLASS_NAMES


@pytest.fixture(scope="module")
def pair():
    options = GraphOptions(floor=1e-6)
    return build_graph(DEMO_MODEL, options), read_graph(onnx.load(DEMO_MODEL), "demo", options)


@pytest.mark.parametrize(
    ("ours_off", "own_rounding", "passes"),
    [(0.0, None, True), (0.5, 0.0, False), (0.5, 0.2, True), (0.5, 0.1, False), (3.0, 50.0, False)],
)
def test_the_tolerance_widens_only_when_needed_and_only_with_the_sources_own_rounding(
    pair, monkeypatch, ours_off, own_rounding, passes
):
    """All in pixels. With an `own_rounding` of None, the second run of the source must not happen."""
    (exported, source), honest = pair, check.runner

    def shifted(model, optimise=True):
        run = honest(model)
        if model is not source.layout.model:
            return run
        shift = ours_off if optimise else ours_off + own_rounding
        return lambda feeds: (found := run(feeds)) | {BOXES: found[BOXES] + shift}

    monkeypatch.setattr(check, "runner", shifted)
    if passes:
        assert check.check_exact(exported, source) is None
    else:
        with pytest.raises(EdgecalError, match="pixels from the source's"):
            check.check_exact(exported, source)


def test_a_fault_that_shows_only_at_the_new_size_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(assemble, "Grid", lambda size, strides: Grid(size[::-1], strides))
    with pytest.raises(EdgecalError, match="failed its check"):
        sdk.export(DEMO_MODEL, tmp_path / "model.onnx", input_size=(128, 256))


def test_a_size_that_is_built_in_is_refused_or_kept(tmp_path):
    model, graph = simplify(onnx.load(DEMO_MODEL)), Builder("fixed")
    index = Index(model)
    first = index.only_reader("images", "Conv")
    inner, first.output[0] = first.output[0], "fixed/before"
    reshaped = graph.value("fixed/before").reshape(1, 16, 128, 128)
    onnx.save(rebuild(model, graph, replace={inner: reshaped.name}), tmp_path / "source.onnx")
    # The same count of pixels, so the reshape itself does not fail.
    with pytest.raises(EdgecalError, match="256x256 built in"):
        build_graph(tmp_path / "source.onnx", GraphOptions(classes=CLASS_NAMES, input_size=(128, 512)))
    kept = build_graph(tmp_path / "source.onnx", GraphOptions(classes=CLASS_NAMES), frame_size=(720, 1280))
    assert kept.spec.identity.input_size == (256, 256)


def test_the_input_fits_the_frames_and_a_later_export_follows_the_calibrator(tmp_path, calibrator):
    fitted = build_graph(DEMO_MODEL, GraphOptions(), frame_size=(720, 1280))
    assert (fitted.spec.identity.input_size, fitted.source_size) == ((160, 256), (256, 256))
    refit = replace(Calibrator.load(calibrator), identity=fitted.spec.identity)
    assert sdk.export(DEMO_MODEL, tmp_path / "model.onnx", calibrator=refit).spec.identity == refit.identity


@pytest.mark.parametrize("role", ["weights", "classes", "text_embeddings", "images"])
def test_no_input_is_replaced_even_with_overwrite(tmp_path, role):
    victim, model = tmp_path / "model.onnx", onnx.load(DEMO_MODEL)
    onnx.save(model, tmp_path / "source.onnx", save_as_external_data=role == "weights", location=victim.name)
    if role != "weights":
        victim.write_bytes(cv2.imencode(".png", frame())[1].tobytes())
    options = {"weights": {}, "images": {"images": [victim]}}.get(role, {role: victim})
    before = victim.read_bytes()
    with pytest.raises(EdgecalError, match="would replace an input"):
        sdk.export(tmp_path / "source.onnx", victim, overwrite=True, **options)
    assert victim.read_bytes() == before
