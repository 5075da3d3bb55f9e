"""Scalers and regressors as one ONNX file of standard operators, by skl2onnx."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import onnx
from skl2onnx import convert_sklearn
from skl2onnx.algebra import onnx_ops as ops
from skl2onnx.common.data_types import DoubleTensorType
from sklearn.kernel_ridge import KernelRidge
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR

from edgecal.exporters.graph.builder import OPSET, Builder, tensor_info
from edgecal.exporters.graph.editing import rebuild
from edgecal.runtime.adaptation.regressor import INPUT, METADATA_KEY, OUTPUT, RegressorInfo


def to_onnx(pipelines: Sequence[Pipeline], shift: np.ndarray, info: RegressorInfo) -> bytes:
    """One column per pipeline, plus `shift`. In float64, since a weak ridge's huge coefficients cancel."""
    graph, columns = Builder("regressor"), []
    for number, pipeline in enumerate(pipelines):
        converted = convert_sklearn(
            pipeline,
            initial_types=[(INPUT, DoubleTensorType([None, len(info.features)]))],
            target_opset=OPSET,
            options={StandardScaler: {"div": "div"}},
            custom_conversion_functions=dict.fromkeys((KernelRidge, SVR), _convert_rbf),
            custom_shape_calculators=dict.fromkeys((KernelRidge, SVR), _one_column),
        )
        part = onnx.compose.add_prefix(converted, f"{number}/", rename_inputs=False).graph
        graph.nodes += part.node
        graph.constants += part.initializer
        columns.append(graph.value(part.output[0].name).reshape(-1, 1))
    graph.constants.append(onnx.numpy_helper.from_array(shift.astype(np.float64), "shift"))
    graph.output(
        OUTPUT, graph.concat(columns, axis=1) + graph.value("shift"), ["n", len(columns)], np.float64
    )
    model = rebuild(graph.model(), inputs=[tensor_info(INPUT, ["n", len(info.features)], np.float64)])
    onnx.helper.set_model_props(model, {METADATA_KEY: msgspec.json.encode(info).decode()})
    return model.SerializeToString()


def _one_column(operator: Any) -> None:
    operator.outputs[0].type = DoubleTensorType([None, 1])


def _convert_rbf(scope: Any, operator: Any, container: Any) -> None:
    """skl2onnx has no converter for kernel ridge, and writes SVR with a non-standard operator."""
    model, x, version = operator.raw_operator, operator.inputs[0], {"op_version": container.target_opset}
    centres = model.support_vectors_ if isinstance(model, SVR) else model.X_fit_
    # A centre without weight keeps the matrices from being empty when SVR needs no support vector.
    centres, weights = (
        np.vstack([centres, np.zeros(centres.shape[1])]),
        np.append(model.dual_coef_, 0.0)[:, None],
    )
    lengths = ops.OnnxReduceSumSquare(x, axes=[1], **version)
    apart = ops.OnnxAdd(ops.OnnxMatMul(x, -2 * centres.T, **version), (centres**2).sum(axis=1), **version)
    kernel = ops.OnnxExp(
        ops.OnnxMul(ops.OnnxAdd(apart, lengths, **version), np.array([-model.gamma]), **version), **version
    )
    intercept = np.asarray(getattr(model, "intercept_", [0.0]), np.float64)
    result = ops.OnnxAdd(
        ops.OnnxMatMul(kernel, weights, **version), intercept, output_names=operator.outputs[:1], **version
    )
    result.add_to(scope, container)
