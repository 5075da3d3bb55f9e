"""CLIP's transformer as ONNX nodes, from weights under the names that transformers gives them.

States are rows, (batch x tokens, width), so that every dense layer is one Gemm at any batch size.
"""

from edgecal.exporters.graph.builder import Value
from edgecal.exporters.sources.checkpoints.checkpoint import TowerConfig
from edgecal.exporters.sources.checkpoints.weights import Weights
from edgecal.runtime.errors import EdgecalError

_LAYER_NORM_EPSILON = 1e-5
# x * sigmoid(1.702 x) is the approximation of GELU with which OpenAI trained CLIP.
_QUICK_GELU_SLOPE = 1.702


def linear(rows: Value, layer: Weights, gain: float = 1.0) -> Value:
    return rows.op("Gemm", layer["weight"].T * gain, layer["bias"] * gain)


def layer_norm(rows: Value, layer: Weights) -> Value:
    return rows.op("LayerNormalization", layer["weight"], layer["bias"], epsilon=_LAYER_NORM_EPSILON)


def gelu(x: Value) -> Value:
    return x * ((x / 2**0.5).op("Erf") + 1.0) * 0.5


def quick_gelu(x: Value) -> Value:
    return x * (x * _QUICK_GELU_SLOPE).op("Sigmoid")


_ACTIVATIONS = {"gelu": gelu, "quick_gelu": quick_gelu}


def encoder(
    rows: Value, weights: Weights, config: TowerConfig, by_head: Value | list[int], mask: Value | None = None
) -> Value:
    """`by_head` is the shape (batch, tokens, heads, depth), and `mask` is added to the attention's logits."""
    if config.hidden_act not in _ACTIVATIONS:
        raise EdgecalError(
            f"{weights.origin} uses the activation {config.hidden_act!r}; edgecal knows CLIP's "
            f"{' and '.join(_ACTIVATIONS)}."
        )
    for layer in weights.numbered("layers."):
        normalised = layer_norm(rows, layer.under("layer_norm1."))
        rows = rows + _attention(normalised, layer.under("self_attn."), config, by_head, mask)
        hidden = linear(layer_norm(rows, layer.under("layer_norm2.")), layer.under("mlp.fc1."))
        rows = rows + linear(_ACTIVATIONS[config.hidden_act](hidden), layer.under("mlp.fc2."))
    return rows


def _attention(
    rows: Value, layer: Weights, config: TowerConfig, by_head: Value | list[int], mask: Value | None
) -> Value:
    width = len(layer["q_proj.bias"])
    depth = width // config.heads(width)
    queries = linear(rows, layer.under("q_proj."), depth**-0.5).op("Reshape", by_head).transpose(0, 2, 1, 3)
    keys = linear(rows, layer.under("k_proj.")).op("Reshape", by_head).transpose(0, 2, 3, 1)
    values = linear(rows, layer.under("v_proj.")).op("Reshape", by_head).transpose(0, 2, 1, 3)
    logits = queries @ keys if mask is None else queries @ keys + mask
    mixed = logits.op("Softmax", axis=-1) @ values
    return linear(mixed.transpose(0, 2, 1, 3).reshape(-1, width), layer.under("out_proj."))
