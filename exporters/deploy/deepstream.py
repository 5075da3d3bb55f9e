"""A frozen model as DeepStream's nvinfer feeds it, and as DeepStream-Yolo's parser reads it."""

import hashlib

import numpy as np
import onnx

from edgecal.exporters.deploy.folder import LABELS_FILE, MARK, MODEL_FILE
from edgecal.exporters.deploy.freeze import reading
from edgecal.exporters.graph.builder import Builder, Value
from edgecal.exporters.graph.editing import opset_of, rebuild
from edgecal.runtime.common import kinds
from edgecal.runtime.formats import spec as tensors
from edgecal.runtime.formats.spec import DetectionColumn, ModelSpec

CONFIG_FILE, SCRIPT_FILE = "config_infer.txt", "build-engine.sh"
OUTPUT = "output"
MODEL = kinds.onnx_kind("model for DeepStream", "deepstream")
# The parser reads a box, a score and a class, which is how DETECTIONS begins.
_COLUMNS = DetectionColumn.CLASS + 1
# nvinfer's numbers for these.
_COLOUR_FORMATS, _FILTERS = {"rgb": 0, "bgr": 1}, {"linear": 1, "bicubic": 2}


def for_nvinfer(model: onnx.ModelProto, spec: ModelSpec) -> onnx.ModelProto:
    """`model` is frozen, with a float input."""
    graph = Builder("edgecal/deepstream", opset_of(model))
    sources = {} if spec.identity.preprocessing.placement == "stretch" else _repainted(graph, spec)
    boxes = graph.value(tensors.DETECTIONS).slice(0, _COLUMNS, axis=2)
    rows = graph.concat([boxes, _flag_row(graph, spec)], axis=1)
    # The parser takes whichever output comes first, so there is only one.
    graph.output(OUTPUT, rows, (spec.batch, spec.identity.budget.survivors + 1, _COLUMNS))
    adapted = rebuild(model, graph, nodes=reading(model, sources), outputs=graph.outputs)
    onnx.helper.set_model_props(adapted, {"edgecal.deepstream": '{"format":"edgecal.deepstream"}'})
    return adapted


def engine_name(model: bytes) -> str:
    """nvinfer loads any engine of the configured name, so an earlier export's must not have it."""
    return f"model-{hashlib.sha256(model).hexdigest()[:8]}.engine"


def build_script(engine: str) -> str:
    return f"""#!/bin/sh
{MARK}
# Builds the engine; run it once on the device. A strongly typed build takes each layer's precision from
# the model, and so keeps the boxes and scores in FP32. With --fp16 their areas would overflow.
set -e
cd "$(dirname "$0")"
PATH="$PATH:/usr/src/tensorrt/bin"
trtexec --onnx={MODEL_FILE} --saveEngine={engine} --stronglyTyped --noTF32 --skipInference
"""


def config(spec: ModelSpec, engine: str) -> str:
    preprocessing = spec.identity.preprocessing
    return f"""{MARK}
# For nvinfer. Paths are relative to this file.
[property]
gpu-id=0
gie-unique-id=1
process-mode=1
network-type=0
onnx-file={MODEL_FILE}
model-engine-file={engine}
labelfile-path={LABELS_FILE}
num-detected-classes={len(spec.identity.vocabulary)}
batch-size={spec.batch}
# Leave this at 0 whatever the model's precision: {SCRIPT_FILE} says why.
network-mode=0
net-scale-factor={1 / preprocessing.divisor!r}
model-color-format={_COLOUR_FORMATS[preprocessing.channels]}
maintain-aspect-ratio={int(preprocessing.placement != "stretch")}
symmetric-padding={int(preprocessing.placement == "centre")}
scaling-compute-hw=1
scaling-filter={_FILTERS[preprocessing.interpolation]}
# The model has done NMS.
cluster-mode=4
# Build this library from github.com/marcoslucianops/DeepStream-Yolo.
custom-lib-path=nvdsinfer_custom_impl_Yolo/libnvdsinfer_custom_impl_Yolo.so
parse-bbox-func-name=NvDsInferParseYolo

[class-attrs-all]
# The model's own threshold has acted already. This one can only raise it.
pre-cluster-threshold=0.000001
topk={spec.identity.budget.survivors}
"""


def _flag_row(graph: Builder, spec: ModelSpec) -> Value:
    """A last row, which the parser skips for its zero score. Its first number is 1 if the result is cut."""
    if spec.version > 1:
        truncated = graph.value(tensors.TRUNCATED).cast()
    else:
        is_full = graph.value(tensors.COUNT).cast() > spec.identity.budget.survivors - 0.5
        truncated = is_full.where(1.0, 1.0 - graph.value(tensors.SETTLED).cast())
    return truncated.reshape(-1, 1, 1) * np.eye(1, _COLUMNS)[None]


def _repainted(graph: Builder, spec: ModelSpec) -> dict[str, Value]:
    """The image with nvinfer's black padding in the network's own grey, and the frame's place in it."""
    image, preprocessing = graph.value(tensors.IMAGE), spec.identity.preprocessing
    height, width = spec.identity.input_size
    if spec.frame_size:
        margins = [graph.constant(np.full((spec.batch, 1), float(x))) for x in _known_margins(spec)]
    else:
        margins = _black_margins(image, spec)
    left, top, right, bottom = margins[0], margins[1], float(width) - margins[2], float(height) - margins[3]

    def within(start: Value, stop: Value, length: int) -> Value:
        middles = np.arange(length)[None] + 0.5
        return ((start < middles) & (stop > middles)).cast()

    rows, columns = within(top, bottom, height), within(left, right, width)
    inside = rows.reshape(-1, 1, height, 1) * columns.reshape(-1, 1, 1, width)
    return {
        tensors.IMAGE: (inside > 0.5).where(image, preprocessing.padding / preprocessing.divisor),
        tensors.CONTENT: graph.concat([left, top, right, bottom], axis=1).reshape(-1),
        tensors.LONG_SIDE: (right - left).op("Max", bottom - top).reshape(-1),
    }


def _known_margins(spec: ModelSpec) -> tuple[int, int, int, int]:
    """Left, top, right and bottom. nvinfer drops an odd row or column of the frame, and rounds down."""
    assert spec.frame_size is not None
    height, width = spec.identity.input_size
    frame_height, frame_width = (max(side - side % 2, 2) for side in spec.frame_size)
    spare_x = max(width - height * frame_width // frame_height, 0)
    spare_y = max(height - width * frame_height // frame_width, 0)
    left, top = (spare_x // 2, spare_y // 2) if spec.identity.preprocessing.placement == "centre" else (0, 0)
    return left, top, spare_x - left, spare_y - top


def _black_margins(image: Value, spec: ModelSpec) -> list[Value]:
    """The same, each of shape (batch, 1), from the wholly black rows and columns at each frame's edges."""
    brightest = image.max(1)
    centred = spec.identity.preprocessing.placement == "centre"

    def spare(lines: Value, length: int) -> Value:
        lit, places = lines > 0.0, np.arange(float(length))[None]
        before = (length - 1.0) - lit.where(places[:, ::-1], 0.0).max(1, keepdims=True)
        after = (length - 1.0) - lit.where(places, 0.0).max(1, keepdims=True)
        # Centred padding is even to within a line, so any more black on one side is the picture's own.
        total = (before * 2.0 + 1.0).op("Min", after * 2.0).op("Min", before + after) if centred else after
        return (lines.max(1, keepdims=True) > 0.0).where(total, 0.0)

    height, width = spec.identity.input_size
    spare_x, spare_y = spare(brightest.max(1), width), spare(brightest.max(2), height)
    # A frame fills the input one way or the other.
    is_tall = spare_x > spare_y
    spare_x, spare_y = is_tall.where(spare_x, 0.0), is_tall.where(0.0, spare_y)
    left, top = ((total * (0.5 if centred else 0.0)).op("Floor") for total in (spare_x, spare_y))
    return [left, top, spare_x - left, spare_y - top]
