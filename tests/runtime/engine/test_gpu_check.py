"""`check-gpu` on the fake GPU."""

import json

import pytest
from gpu_fixtures import gpu_fixture  # noqa: F401

from edgecal.runtime import EdgecalError
from edgecal.runtime.backends.tensorrt import TensorRTBackend
from edgecal.sdk.gpucheck import schedule
from edgecal.sdk.gpucheck.checking import check_gpu, render_gpu_check

ON_EACH = ("build", "speed", "swap tables", "swap prompts", "crowd")


def statuses(check):
    return {step.name: step.status for step in check.steps}


def test_every_step_passes_on_a_sound_gpu_and_is_written_down(gpu, tmp_path, monkeypatch):
    # tests/test_install.py builds all three.
    monkeypatch.setattr(schedule, "_PRECISIONS", ("fp32",))
    check = check_gpu(output=tmp_path / "gpu.json", frames=1, minutes=60)
    assert statuses(check) == dict.fromkeys([*ON_EACH, "tail's share", "host-side NMS"], "passed")
    assert json.loads((tmp_path / "gpu.json").read_text()) == check.data and check.verdict == "passed"
    figures = {step.name: step.figures for step in check.steps}
    pipelines = figures["host-side NMS"]
    assert abs(pipelines["edgecal_boxes"] - pipelines["host_nms_boxes"]) <= 1 < pipelines["edgecal_boxes"]
    assert figures["crowd"]["objects"] > pipelines["edgecal_boxes"] / 8
    assert figures["tail's share"]["network_ms"] > 0 and not gpu.cuda.live
    assert "Verdict: passed" in list(render_gpu_check(check))[-1]


def test_an_engine_that_ignores_new_tables_fails_that_step_alone(
    gpu, for_tensorrt, scenes, tmp_path, monkeypatch
):
    set_inputs = TensorRTBackend.set_inputs

    def deaf_once_captured(backend, values):
        ignored = "temperature" if backend._graph else None
        set_inputs(backend, {name: value for name, value in values.items() if name != ignored})

    monkeypatch.setattr(TensorRTBackend, "set_inputs", deaf_once_captured)
    check = check_gpu(
        for_tensorrt, tmp_path / "gpu.json", images=scenes.parent / "images", frames=1, minutes=60
    )
    assert [name for name, status in statuses(check).items() if status == "failed"] == ["swap tables"]
    assert check.verdict == "failed" and statuses(check)["host-side NMS"] == "not applicable"


def test_steps_past_the_time_limit_are_not_run_and_not_passed(gpu, for_tensorrt, tmp_path):
    check = check_gpu(for_tensorrt, tmp_path / "gpu.json", minutes=1e-9)
    assert statuses(check)["build"] == "passed" and statuses(check)["crowd"] == "not run"
    assert check.verdict == "unverified"


def test_mistakes_are_refused_and_write_nothing(gpu, calibrated, tmp_path):
    (tmp_path / "mine.json").write_text("{}")
    with pytest.raises(EdgecalError, match="--overwrite"):
        check_gpu(output=tmp_path / "mine.json")
    with pytest.raises(EdgecalError, match="for the cpu target"):
        check_gpu(calibrated, tmp_path / "gpu.json")
    assert [path.name for path in tmp_path.iterdir()] == ["mine.json"]
