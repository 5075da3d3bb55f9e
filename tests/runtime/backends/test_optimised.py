import numpy as np
import pytest

from edgecal.exporters.graph.builder import Builder
from edgecal.runtime.backends import optimised
from edgecal.runtime.backends.ort import open_session

pytestmark = pytest.mark.skipif(not optimised.Path("/proc/cpuinfo").exists(), reason="Linux only")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(optimised.FOLDER_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setattr(optimised, "_FEWEST_BYTES", 0)
    return tmp_path / "cache/optimised-models"


def write(path, weight):
    graph = Builder()
    graph.output("y", graph.input("x", (1, 32, 1, 1)).op("Conv", np.full((32, 32, 1, 1), weight)), None)
    path.write_bytes(graph.model().SerializeToString())
    return path


def result(path):
    return open_session(path).run(None, {"x": np.ones((1, 32, 1, 1), np.float32)})[0].max()


def test_the_cache_serves_a_file_only_until_it_changes(tmp_path, cache):
    model = write(tmp_path / "model.onnx", 1.0)
    assert result(model) == result(model) == 32
    assert len(list(cache.iterdir())) == 1
    write(tmp_path / "new.onnx", 2.0).replace(model)
    assert result(model) == 64


def test_a_damaged_entry_is_made_again(tmp_path, cache):
    model = write(tmp_path / "model.onnx", 1.0)
    result(model)
    next(cache.glob(f"*/{optimised.WEIGHTS}")).write_bytes(b"")
    assert result(model) == 32
    assert next(cache.glob(f"*/{optimised.WEIGHTS}")).stat().st_size >= 32 * 32 * 4


def test_the_cache_keeps_to_its_capacity(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(optimised, "_CAPACITY_BYTES", 12_000)
    assert [result(write(tmp_path / f"{n}.onnx", float(n))) for n in range(5)] == [0, 32, 64, 96, 128]
    assert 0 < sum(path.stat().st_size for path in cache.glob("*/*")) <= 12_000


def test_a_model_loads_where_the_cache_cannot_be_written(tmp_path, cache):
    cache.parent.write_text("a file in the folder's place")
    assert result(write(tmp_path / "model.onnx", 1.0)) == 32
