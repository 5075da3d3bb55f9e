"""OWL-ViT (Minderer et al., 2022): CLIP's image tower, with a box and an embedding for every patch."""

from functools import partial

import cv2
import numpy as np

from edgecal.exporters.graph.builder import Value
from edgecal.exporters.sources.checkpoints.checkpoint import Checkpoint, TowerConfig
from edgecal.exporters.sources.checkpoints.clip import encoder, gelu, layer_norm, linear
from edgecal.exporters.sources.checkpoints.weights import Weights
from edgecal.exporters.sources.family import Family, Network
from edgecal.exporters.sources.layouts import from_centres
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import NAME, Preprocessing

_PREPROCESSING = Preprocessing(
    placement="stretch",
    interpolation="bicubic",
    mean=(0.48145466, 0.4578275, 0.40821073),
    deviation=(0.26862954, 0.26130258, 0.27577711),
)
_TOWER = "owlvit.vision_model."
_PATCHES = "embeddings.patch_embedding.weight"
_POSITIONS = "embeddings.position_embedding.weight"
# The margins with which it was trained, inside a norm and inside a logit.
_NORM_MARGIN = 1e-6
_LOGIT_MARGIN = 1e-4


def _network(checkpoint: Checkpoint) -> Network | None:
    if checkpoint.config.model_type != "owlvit":
        return None
    weights = checkpoint.weights.only(_TOWER, "class_head.", "box_head.", "layer_norm.")
    patch = weights[_TOWER + _PATCHES].shape[-1]
    side = _trained_cells(weights.under(_TOWER)) * patch
    return Network(
        name="OWL-ViT",
        write=partial(_write, weights, checkpoint.config.vision_config),
        weights=weights,
        input_size=(side, side),
        strides=(patch,),
        has_grid=False,
        text_width=len(weights["class_head.dense0.bias"]),
        prompts_interact=False,
        template=f"a photo of a {NAME}",
    )


def _write(
    weights: Weights, config: TowerConfig, image: Value, text: Value, size: tuple[int, int]
) -> tuple[Value, Value]:
    patch = weights[_TOWER + _PATCHES].shape[-1]
    if size[0] % patch or size[1] % patch:
        raise EdgecalError(
            f"This OWL-ViT cuts frames into patches of {patch} pixels, so each side of --input-size "
            f"must be a multiple of {patch}; got {size[0]}x{size[1]}."
        )
    cells = (size[0] // patch, size[1] // patch)
    rows = layer_norm(
        _patch_features(weights.under(_TOWER), config, image, cells), weights.under("layer_norm.")
    )

    hidden = gelu(linear(rows, weights.under("box_head.dense0.")))
    hidden = gelu(linear(hidden, weights.under("box_head.dense1.")))
    offsets = linear(hidden, weights.under("box_head.dense2.")).reshape(-1, cells[0] * cells[1], 4)
    fractions = (offsets + _box_prior(cells)).op("Sigmoid").reshape(-1, 4)
    boxes = from_centres(fractions * np.tile(size[::-1], 2).astype(np.float32))

    embedded = linear(rows, weights.under("class_head.dense0."))
    shift = linear(rows, weights.under("class_head.logit_shift."))
    scale = linear(rows, weights.under("class_head.logit_scale.")).op("Elu") + 1.0
    cosines = _unit_rows(embedded) @ _unit_rows(text).transpose(1, 0)
    return (cosines + shift) * scale, boxes


def _patch_features(tower: Weights, config: TowerConfig, image: Value, cells: tuple[int, int]) -> Value:
    """One row per patch: its last state, multiplied by the class token's."""
    kernel = tower[_PATCHES]
    width, tokens = len(kernel), cells[0] * cells[1] + 1
    patches = image.op("Conv", kernel, strides=kernel.shape[2:]).reshape(0, width, -1).transpose(0, 2, 1)
    # The class token is a constant, so it can ride on the first position; that suits any batch.
    positions = _positions(tower, cells)
    positions[0] += tower["embeddings.class_embedding"]
    rows = (patches.op("Pad", [0, 1, 0, 0, 0, 0]) + positions).reshape(-1, width)
    rows = layer_norm(rows, tower.under("pre_layernorm."))
    heads = config.heads(width)
    rows = encoder(rows, tower.under("encoder."), config, [-1, tokens, heads, width // heads])
    states = layer_norm(rows, tower.under("post_layernorm.")).reshape(-1, tokens, width)
    return (states.slice(1, tokens, axis=1) * states.slice(0, 1, axis=1)).reshape(-1, width)


def _trained_cells(tower: Weights) -> int:
    return round((len(tower[_POSITIONS]) - 1) ** 0.5)


def _positions(tower: Weights, cells: tuple[int, int]) -> np.ndarray:
    """The learnt position embeddings, interpolated to another input size as transformers does it."""
    learnt, side = tower[_POSITIONS], _trained_cells(tower)
    planes = learnt[1:].T.reshape(-1, side, side)
    resized = [cv2.resize(plane, cells[::-1], interpolation=cv2.INTER_CUBIC).ravel() for plane in planes]
    return np.vstack([learnt[:1], np.transpose(resized)])


def _box_prior(cells: tuple[int, int]) -> np.ndarray:
    """The logits of a box of one patch's size, centred on that patch's bottom right corner."""
    corners = (np.indices(cells)[::-1].reshape(2, -1).T + 1) / cells[::-1]
    fractions = np.hstack([corners, np.broadcast_to(1 / np.array(cells[::-1]), corners.shape)])
    return np.log(fractions + _LOGIT_MARGIN) - np.log(1 - fractions + _LOGIT_MARGIN)


def _unit_rows(rows: Value) -> Value:
    return rows / ((rows * rows).sum(1, keepdims=True).op("Sqrt") + _NORM_MARGIN)


FAMILY = Family(preprocessing=_PREPROCESSING, network=_network)
