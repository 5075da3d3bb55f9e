"""The configuration under which Triton serves a frozen model, with its ONNX Runtime backend."""

import onnx

from edgecal.exporters.deploy.folder import MARK
from edgecal.exporters.graph.editing import dimensions
from edgecal.runtime.formats.spec import ModelSpec

NAME, CONFIG_FILE = "detector", "config.pbtxt"
_TYPES: dict[int, str] = {
    onnx.TensorProto.FLOAT: "TYPE_FP32",
    onnx.TensorProto.INT32: "TYPE_INT32",
    onnx.TensorProto.UINT8: "TYPE_UINT8",
}
_WITHOUT_TF32 = """optimization { execution_accelerators { gpu_execution_accelerator [
  { name: "cuda", parameters { key: "use_tf32", value: "0" } }
] } }"""


def config(model: onnx.ModelProto, spec: ModelSpec) -> str:
    """It gives no name, so that the folder may be renamed."""
    lines = [
        MARK,
        'platform: "onnxruntime_onnx"',
        "# The batch is fixed, so it is part of each shape.",
        "max_batch_size: 0",
        *(_tensor("input", info) for info in model.graph.input),
        *(_tensor("output", info) for info in model.graph.output),
    ]
    if spec.profile.builds_engine:
        lines += ["# TF32 would round the products that give boxes and scores to ten bits.", _WITHOUT_TF32]
    else:
        lines += ["# This export was made for a CPU.", "instance_group [{ count: 1, kind: KIND_CPU }]"]
    return "\n".join(lines) + "\n"


def _tensor(role: str, info: onnx.ValueInfoProto) -> str:
    kind = _TYPES[info.type.tensor_type.elem_type]
    return f'{role} [{{ name: "{info.name}", data_type: {kind}, dims: {list(dimensions(info))} }}]'
