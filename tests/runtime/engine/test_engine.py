"""The TensorRT backend against the strict double."""

import gc
import json
import threading

import numpy as np
import pytest
from fake_gpu import Status
from gpu_fixtures import engine_fixture, engine_of, gpu_fixture  # noqa: F401
from support import DEMO_MODEL, as_rows, frame, shifted

from edgecal import sdk
from edgecal.runtime import Detector, EdgecalError, inspect
from edgecal.runtime.backends import open_backend
from edgecal.runtime.engine.description import info_path

IMAGE_BYTES = 256 * 256 * 3


def test_it_gives_the_models_detections_and_swaps_tables_without_a_new_graph(gpu, engine, for_tensorrt):
    with Detector(engine) as ours, Detector(for_tensorrt) as theirs:
        first = ours(frame(0))
        for seed in range(1, 5):
            assert np.array_equal(
                as_rows(ours(frame(seed), seed / 10)), as_rows(theirs(frame(seed), seed / 10))
            )
        assert np.array_equal(as_rows(first), as_rows(theirs(frame(0))))
        for detector in (ours, theirs):
            detector.load_calibrator(shifted(detector.calibrator, 1))
        assert np.array_equal(as_rows(ours(frame())), as_rows(theirs(frame())))
        assert ours.backend == inspect(engine).data["backend"] == "tensorrt"
    assert gpu.cuda.calls.count("cudaGraphInstantiate") == 1
    assert not gpu.cuda.live and gpu.freed == ["context", "engine", "runtime"]


def test_a_frame_is_one_launch_with_bytes_up_and_detections_down(gpu, engine):
    with Detector(engine, monitor=False) as detector:
        detector(frame())
        gpu.cuda.calls.clear()
        gpu.cuda.copies.clear()
        detector(frame()[::-1])
    assert gpu.cuda.calls[:4] == [
        "cudaMemcpyAsync",
        "cudaGraphLaunch",
        "cudaStreamSynchronize",
        "cudaGraphExecDestroy",
    ]
    assert set(gpu.cuda.copies) == {("up", IMAGE_BYTES), ("down", 300 * 7 * 4), ("down", 4)}


def test_the_next_frame_goes_up_while_this_one_runs(gpu, engine, for_tensorrt):
    backend = open_backend(engine)
    with Detector(backend, monitor=False) as detector, Detector(for_tensorrt) as plain:
        this, following = detector.prepare(frame()), detector.prepare(frame()[::-1])
        detector(this)

        def meanwhile(outputs):
            uploader = threading.Thread(target=backend.stage, args=[following.image])
            uploader.start()
            uploader.join()

        gpu.spoil = meanwhile
        assert np.array_equal(as_rows(detector(this)), as_rows(plain(this)))
        gpu.spoil = lambda outputs: None
        gpu.cuda.copies.clear()
        assert np.array_equal(as_rows(detector(following)), as_rows(plain(following)))
        assert gpu.cuda.copies[0] == ("across", IMAGE_BYTES) and "up" not in dict(gpu.cuda.copies)
    assert not gpu.cuda.live


def test_a_stream_uploads_every_frame_ahead(gpu, engine, for_tensorrt):
    frames = [frame(seed) for seed in range(14)]
    with Detector(engine) as ours, Detector(for_tensorrt) as theirs:
        for result, pixels in zip(ours.stream(frames), frames, strict=True):
            assert np.array_equal(as_rows(result.detections), as_rows(theirs(pixels)))
    assert gpu.cuda.copies.count(("across", IMAGE_BYTES)) == len(frames) and not gpu.cuda.live


def test_staged_frames_are_never_mixed_up_however_many_wait(gpu, engine, for_tensorrt):
    backend = open_backend(engine)
    with Detector(backend, monitor=False) as detector, Detector(for_tensorrt) as plain:
        frames = [detector.prepare(frame(seed)) for seed in range(7)]
        for ready in frames:
            backend.stage(ready.image)
        for ready in (*frames[::-1], frames[-1]):
            assert np.array_equal(as_rows(detector(ready)), as_rows(plain(ready)))
    backend.stage(frames[0].image)
    assert gpu.cuda.copies.count(("across", IMAGE_BYTES)) == 4 and not gpu.cuda.live


def test_a_failed_capture_is_explained_and_plain_enqueues_serve(gpu, engine, for_tensorrt, caplog):
    gpu.can_capture = False
    with Detector(engine) as ours, Detector(for_tensorrt) as theirs:
        for seed in range(3):
            assert np.array_equal(as_rows(ours(frame(seed))), as_rows(theirs(frame(seed))))
    assert len(caplog.messages) == gpu.cuda.calls.count("cudaStreamBeginCapture") == 1
    assert "plain enqueues" in caplog.text and "Layer 7 synchronises" in caplog.text
    assert not gpu.cuda.live


def test_every_failing_call_is_reported_and_nothing_leaks(gpu, engine, caplog):
    def use():
        backend = open_backend(engine)
        with Detector(backend, monitor=False) as detector:
            detector(frame())
            backend.stage((ready := detector.prepare(frame())).image)
            detector(ready)

    use()
    calls = list(gpu.cuda.calls)
    # The first and last use of each function, which covers nearly every place that calls it.
    for place in {calls.index(x) for x in calls} | {len(calls) - 1 - calls[::-1].index(x) for x in calls}:
        gpu.cuda.__init__()
        gpu.cuda.fail_at = place + 1
        caplog.clear()
        try:
            use()
            reported = caplog.text
        except EdgecalError as error:
            reported = str(error)
        assert f"{calls[place]} failed" in reported
        assert len(gpu.cuda.live) == ("Free" in calls[place] or "Destroy" in calls[place]), calls[place]


def test_a_description_without_the_gpus_size_still_opens(gpu, engine):
    described = json.loads(info_path(engine).read_text())
    del described["multiprocessors"]
    info_path(engine).write_text(json.dumps(described))
    with Detector(engine) as detector:
        assert len(detector(frame()))


def test_a_forgotten_detector_frees_its_memory(gpu, engine):
    Detector(engine)(frame())
    gc.collect()
    assert not gpu.cuda.live


def test_unsettled_frames_and_collecting_work_on_an_engine(gpu, tmp_path, scenes, run):
    sdk.export(DEMO_MODEL, tmp_path / "hasty.onnx", target="tensorrt", nms_rounds=2)
    collected = sdk.collect(engine_of(tmp_path / "hasty.onnx", tmp_path / "hasty.engine"), scenes, limit=5)
    assert collected.info.identity == run.info.identity
    assert collected.survivors.logit == pytest.approx(run.survivors.logit[run.survivors.image < 5], abs=1e-4)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda gpu, path: setattr(gpu, "__version__", "10.7.0"), "built for tensorrt 10.3.0.*Rebuild"),
        (lambda gpu, path: setattr(gpu.cuda, "name", b"Thor"), "built for Orin.*Thor.*Rebuild"),
        (
            lambda gpu, path: setattr(gpu.cuda, "multiprocessors", 16),
            "with 8 multiprocessors.*has 16.*Rebuild",
        ),
        (lambda gpu, path: setattr(gpu.cuda, "driver", 0), "needs an NVIDIA GPU"),
        (
            lambda gpu, path: setattr(gpu.cuda, "start_status", Status.cudaErrorNoDevice),
            "needs an NVIDIA GPU",
        ),
        (lambda gpu, path: setattr(gpu.cuda, "start_status", Status.cudaErrorUnknown), "cudaErrorUnknown"),
        (
            lambda gpu, path: setattr(gpu.cuda, "start_status", Status.cudaErrorInsufficientDriver),
            "InsufficientDriver.*cuda-bindings<13",
        ),
        (lambda gpu, path: path.write_bytes(b"cut"), "cut short"),
        (lambda gpu, path: path.with_suffix(".engine.json").unlink(), "needs its description"),
    ],
)
def test_an_engine_from_elsewhere_says_how_to_rebuild(gpu, engine, change, reason):
    change(gpu, engine)
    with pytest.raises(EdgecalError, match=reason):
        Detector(engine)
    assert not gpu.cuda.live
