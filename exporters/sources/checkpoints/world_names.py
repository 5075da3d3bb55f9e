"""Finding YOLO-World v2's tensors in a checkpoint, under the official names or Ultralytics'."""

from edgecal.exporters.sources.checkpoints.checkpoint import Checkpoint
from edgecal.exporters.sources.checkpoints.weights import Weights
from edgecal.runtime.errors import EdgecalError

_BACKBONE = "backbone.image_model."
# The official beginning of a name, and the number of Ultralytics' layer.
_LAYERS = {
    f"{_BACKBONE}stem.": "0.",
    **{f"{_BACKBONE}stage{n}.0.": f"{2 * n - 1}." for n in (1, 2, 3, 4)},
    **{f"{_BACKBONE}stage{n}.1.": f"{2 * n}." for n in (1, 2, 3, 4)},
    f"{_BACKBONE}stage4.2.": "9.",
    "neck.top_down_layers.0.": "12.",
    "neck.top_down_layers.1.": "15.",
    "neck.downsample_layers.0.": "16.",
    "neck.bottom_up_layers.0.": "18.",
    "neck.downsample_layers.1.": "19.",
    "neck.bottom_up_layers.1.": "21.",
    "bbox_head.head_module.reg_preds.": "22.cv2.",
    "bbox_head.head_module.cls_preds.": "22.cv3.",
    "bbox_head.head_module.cls_contrasts.": "22.cv4.",
}
_PARTS = {
    "main_conv": "cv1",
    "conv1": "cv1",
    "final_conv": "cv2",
    "conv2": "cv2",
    "blocks": "m",
    "attn_block": "attn",
    "guide_fc": "gl",
    "project_conv": "proj_conv",
}
# A segmentation model's mask branch, which boxes do not need.
_MASKS = ("bbox_head.head_module.seg_preds.", "bbox_head.head_module.proto_pred.")


def is_official(checkpoint: Checkpoint) -> bool:
    return not checkpoint.is_folder and f"{_BACKBONE}stem.conv.weight" in checkpoint.weights


def world_weights(checkpoint: Checkpoint) -> Weights | None:
    """The detector's tensors as Ultralytics names them after `model.`, or None for another design."""
    if checkpoint.is_folder:
        return None
    if is_official(checkpoint):
        return _from_official(checkpoint.weights)
    weights = checkpoint.weights.under("model.")
    if "12.attn.gl.weight" in weights and "16.key.0.weight" in weights:
        raise _version_1(checkpoint.name, "yolov8s-worldv2.pt")
    is_world = all(name in weights for name in ("12.attn.gl.weight", "22.cv4.0.norm.weight"))
    has_extras = any(".attn.ec." in name or name.endswith(".attn.scale") for name in weights)
    # A model that was trained with another activation has the same tensors.
    layers = checkpoint.ultralytics.layers
    activations = [kind for path, kind in layers.items() if path.endswith(".act") and "proj_conv" not in path]
    return weights if is_world and not has_extras and set(activations) <= {"SiLU"} else None


def _from_official(weights: Weights) -> Weights:
    if any(name.startswith("neck.text_enhancer.") for name in weights):
        raise _version_1(weights.origin, "one with v2 in its name, or V2.1's s_stage1-d1c1d7d8.pth")
    if any(".guide_convs." in name or ".cls_contrasts.0.conv." in name for name in weights):
        raise EdgecalError(
            f"{weights.origin} is reparameterised: its prompts are built in, and it has lost its text side. "
            "Give the checkpoint that it was made from, with --classes; edgecal builds the prompts in itself."
        )
    renamed = {}
    # Prompt tuning adds `embeddings` and `adapter`, without which the rest would score wrongly.
    for name, load in weights.only(
        _BACKBONE, "neck.", "bbox_head.", "embeddings", "adapter."
    ).loaders.items():
        start = next((start for start in _LAYERS if name.startswith(start)), None)
        parts = [_PARTS.get(part, part) for part in name.removeprefix(start or "").split(".")]
        if start and "embed_conv" not in parts and "scale" not in parts:
            renamed[_LAYERS[start] + ".".join(parts)] = load
        elif not name.startswith(_MASKS):
            raise EdgecalError(
                f"{weights.origin} has the tensor {name}, which YOLO-World v2 lacks, so it is of another "
                "design. Export it to ONNX with the code that trained it, and give edgecal that file."
            )
    return Weights(renamed, weights.origin)


def _version_1(name: str, example: str) -> EdgecalError:
    return EdgecalError(
        f"{name} is a YOLO-World v1 checkpoint, and edgecal reads v2 and V2.1. Use one of those: {example}."
    )
