"""The folders for DeepStream and Triton, used as those runtimes' sources and schemas say they would be."""

import configparser
import importlib.util
import os
import subprocess
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
from google.protobuf import text_format
from support import DEMO_MODEL, as_rows, assert_same, frame

from edgecal import sdk
from edgecal.exporters.deploy import batching
from edgecal.exporters.graph.editing import copy_node
from edgecal.runtime import Detector, EdgecalError
from edgecal.runtime.frames.letterbox import letterbox
from edgecal.sdk.commands.handover import hand_over


class Nvinfer:
    """nvinfer's scaling and DeepStream-Yolo's parser, set only by the folder's configuration."""

    def __init__(self, folder):
        self.config = configparser.ConfigParser()
        self.config.read(folder / "config_infer.txt")
        self.settings = self.config["property"]
        self.session = onnxruntime.InferenceSession(folder / self.settings["onnx-file"])
        self.labels = (folder / self.settings["labelfile-path"]).read_text("utf-8").splitlines()
        (self.input,) = self.session.get_inputs()
        assert self.input.type == "tensor(float)" and self.input.shape[0] == self.settings.getint(
            "batch-size"
        )
        assert len(self.labels) == self.settings.getint("num-detected-classes")
        assert (self.settings["cluster-mode"], self.settings["scaling-filter"]) == ("4", "1")

    def __call__(self, frames):
        planes, placements = zip(*map(self._scaled, frames), strict=True)
        self.output = self.session.run(None, {self.input.name: np.stack(planes)})[0]
        return [self._parsed(rows, *at) for rows, at in zip(self.output, placements, strict=True)]

    def _scaled(self, pixels):
        settings, (net_height, net_width), (height, width) = (
            self.settings,
            self.input.shape[2:],
            pixels.shape[:2],
        )
        size = (net_width, net_height)
        if settings.getboolean("maintain-aspect-ratio"):
            is_wide = net_width * height / width <= net_height
            size = (
                (net_width, int(net_width * height / width))
                if is_wide
                else (int(net_height * width / height), net_height)
            )
        left, top = (net_width - size[0]) // 2, (net_height - size[1]) // 2
        left, top = (left, top) if settings.getboolean("symmetric-padding") else (0, 0)
        canvas = np.zeros((net_height, net_width, 3), np.float32)
        canvas[top : top + size[1], left : left + size[0]] = cv2.resize(pixels, size)
        canvas = canvas[..., ::-1] if settings["model-color-format"] == "0" else canvas
        planes = canvas.transpose(2, 0, 1) * np.float32(settings["net-scale-factor"])
        return planes, ([left, top] * 2, [size[0] / width, size[1] / height] * 2)

    def _parsed(self, rows, offset, ratio):
        assert rows.shape[1] == 6
        rows = rows[rows[:, 4] >= self.config["class-attrs-all"].getfloat("pre-cluster-threshold")]
        rows = rows[(rows[:, 2:4] - rows[:, :2] >= 1).all(axis=1)]
        return np.column_stack([(rows[:, :4] - offset) / ratio, rows[:, 4:]])


def camera(seed, width, height):
    return cv2.resize(frame(seed), (width, height))


@pytest.fixture(scope="module")
def detector(for_tensorrt):
    with Detector(for_tensorrt, monitor=False) as opened:
        yield opened


def test_deepstream_finds_what_detector_finds_in_frames_of_any_shape(for_tensorrt, detector, tmp_path):
    hand_over(for_tensorrt, tmp_path, to="deepstream", batch=2)
    nvinfer = Nvinfer(tmp_path)
    shaded = camera(4, 640, 360)
    shaded[:60], shaded[:, :80] = 0, 0
    frames = [camera(0, 1280, 720), camera(1, 480, 640), camera(2, 300, 300), camera(3, 512, 342)]
    frames += [shaded, np.zeros((256, 256, 3), np.uint8)]
    found = [rows for first in (0, 2, 4) for rows in nvinfer(frames[first : first + 2])]
    for pixels, rows in zip(frames, found, strict=True):
        assert_same(rows, as_rows(detector(pixels)), scores=1e-3)
    assert sum(map(len, found)) > 6 and nvinfer.labels == list(detector.class_names)


def test_deepstream_with_a_frame_size_keeps_a_videos_own_black_bars(for_tensorrt, detector, tmp_path):
    hand_over(for_tensorrt, tmp_path, to="deepstream", frame_size=(720, 1280), threshold=0.1)
    pixels = camera(0, 1280, 720)
    pixels[:90], pixels[-90:] = 0, 0
    (rows,) = Nvinfer(tmp_path)([pixels])
    assert len(rows)
    assert_same(rows, as_rows(detector(pixels, 0.1)), scores=1e-3)


def test_deepstream_says_when_a_result_is_cut_and_builds_strongly_typed(tmp_path):
    hand_over(DEMO_MODEL, tmp_path / "a b", to="deepstream", survivors=2, precision="fp16")
    nvinfer = Nvinfer(tmp_path / "a b")
    flags = [(len(nvinfer([x])[0]), nvinfer.output[0, -1, 0]) for x in (frame(), np.full_like(frame(), 99))]
    assert flags == [(2, 1), (0, 0)] and nvinfer.settings["network-mode"] == "0"
    (tmp_path / "trtexec").write_text('#!/bin/sh\ntest -f model.onnx && echo "$@"\n')
    (tmp_path / "trtexec").chmod(0o755)
    path = {"PATH": f"{tmp_path}:{os.defpath}"}
    asked = subprocess.check_output(
        ["/bin/sh", tmp_path / "a b/build-engine.sh"], env=path, text=True
    ).split()
    assert {"--stronglyTyped", f"--saveEngine={nvinfer.settings['model-engine-file']}"} <= set(asked)


def triton_config(path):
    """Parsed by Triton's own schema, which is loaded alone since the rest of its package needs gRPC."""
    package = Path(importlib.util.find_spec("tritonclient").origin).parent
    found = importlib.util.spec_from_file_location("model_config_pb2", package / "grpc/model_config_pb2.py")
    schema = importlib.util.module_from_spec(found)
    found.loader.exec_module(schema)
    return schema, text_format.Parse(path.read_text(), schema.ModelConfig())


def test_tritons_schema_reads_the_configuration_and_it_fits_the_model(calibrated, tmp_path):
    hand_over(calibrated, tmp_path, to="triton", frame_size=(240, 320), batch=2)
    schema, config = triton_config(tmp_path / "detector/config.pbtxt")
    assert (config.platform, config.max_batch_size, config.name) == ("onnxruntime_onnx", 0, "")
    session = onnxruntime.InferenceSession(tmp_path / "detector/1/model.onnx")
    types = {
        "tensor(uint8)": schema.TYPE_UINT8,
        "tensor(float)": schema.TYPE_FP32,
        "tensor(int32)": schema.TYPE_INT32,
    }
    for stated, real in ((config.input, session.get_inputs()), (config.output, session.get_outputs())):
        assert [(x.name, x.data_type, x.dims) for x in stated] == [
            (x.name, types[x.type], x.shape) for x in real
        ]
    with Detector(calibrated) as plain:
        ready = [letterbox(camera(seed, 320, 240), plain.spec.identity) for seed in (0, 1)]
        feeds = {"image": np.concatenate([each.image for each in ready])}
        for each, rows, count in zip(ready, *session.run(["detections", "count"], feeds), strict=True):
            found = np.column_stack([each.placement.to_frame(rows[:count, :4]), rows[:count, 4:6]])
            assert_same(found, as_rows(plain(each)))


def test_triton_runs_a_gpu_export_without_tf32(for_tensorrt, tmp_path):
    hand_over(for_tensorrt, tmp_path, to="triton")
    config = triton_config(tmp_path / "detector/config.pbtxt")[1]
    (cuda,) = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert (cuda.name, dict(cuda.parameters)) == ("cuda", {"use_tf32": "0"}) and not config.instance_group


def test_labels_keep_their_ids_whatever_the_names(tmp_path):
    model, names = onnx.load(DEMO_MODEL), ["a;b", "two\nlines", "Straße", "d", "e", " "]
    onnx.helper.set_model_props(model, {"names": repr(names)})
    onnx.save(model, tmp_path / "named.onnx")
    hand_over(tmp_path / "named.onnx", tmp_path, to="triton")
    lines = (tmp_path / "detector/labels.txt").read_text("utf-8").splitlines()
    assert lines == ["a,b", "two lines", "Straße", "d", "e", "(padding)"]


def test_a_folder_replaces_only_its_own_files_and_never_reuses_an_engine(for_tensorrt, calibrated, tmp_path):
    (tmp_path / "labels.txt").write_text("mine")
    with pytest.raises(EdgecalError, match=r"labels.txt exists"):
        hand_over(for_tensorrt, tmp_path, to="deepstream")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    engines = set()
    for threshold, overwrite in ((0.3, True), (0.4, False)):
        hand_over(for_tensorrt, tmp_path, to="deepstream", threshold=threshold, overwrite=overwrite)
        engines.add(Nvinfer(tmp_path).settings["model-engine-file"])
    assert len(engines) == 2
    with pytest.raises(EdgecalError, match="cannot take a model for the cpu target"):
        hand_over(calibrated, tmp_path, to="deepstream")


def test_a_network_that_cannot_be_widened_still_takes_a_batch(calibrated, tmp_path, monkeypatch):
    monkeypatch.setattr(
        batching, "_widened", lambda node, index, graph, batch: _first_frame_only(node, graph)
    )
    sdk.export(calibrated, tmp_path / "two.onnx", batch=2)
    with Detector(tmp_path / "two.onnx") as batched, Detector(calibrated) as single:
        assert_same(as_rows(batched([frame(0), frame(1)])[1]), as_rows(single(frame(1))))


def _first_frame_only(node, graph):
    inputs = [graph.value(x).take([0, 0]).name if x == "image" else x for x in node.input]
    return copy_node(node, inputs, list(node.output))


@pytest.mark.parametrize("target", ["cpu", "tensorrt", "openvino"])
def test_a_batch_is_one_run_of_distinct_frames(target, calibrator, calibrated, tmp_path):
    sdk.export(DEMO_MODEL, tmp_path / "three.onnx", target=target, calibrator=calibrator, batch=3)
    nodes = onnx.load(tmp_path / "three.onnx").graph.node
    assert sum("image" in node.input for node in nodes) == 1, "the network was copied for each frame"
    frames = [frame(seed) for seed in range(4)]
    with Detector(tmp_path / "three.onnx") as batched, Detector(calibrated) as single:
        for found, pixels in zip(batched(frames, 0.1), frames, strict=True):
            assert_same(as_rows(found), as_rows(single(pixels, 0.1)), scores=1e-3)
    with pytest.raises(EdgecalError, match="batches of 3 already"):
        sdk.export(tmp_path / "three.onnx", tmp_path / "two.onnx", batch=2)
