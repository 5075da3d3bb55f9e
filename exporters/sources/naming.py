"""What a MODEL argument names. This imports nothing heavy, so a device can ask too."""

import os
import re
from pathlib import Path

from edgecal.runtime.common.files import PathLike

CHECKPOINT_SUFFIXES = (".pt", ".pth", ".safetensors")
# Before OWNER/NAME/FILE, for one file on the Hugging Face hub.
HUB_FILE = "hf://"
_OTHER_SUFFIXES = (".onnx", ".engine", ".plan", ".trt", ".json", ".npz", ".npy", ".bin", ".yaml", ".zip")


def is_hub_name(model: PathLike) -> bool:
    """Whether this is OWNER/NAME, and cannot be a mistyped path: that must not be sent anywhere."""
    if not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model, re.ASCII):
        return False
    is_file_name = model.lower().endswith(CHECKPOINT_SUFFIXES + _OTHER_SUFFIXES)
    return not is_file_name and not os.path.lexists(model.partition("/")[0])


def is_checkpoint(model: PathLike) -> bool:
    """Whether `model` is weights, which must be exported first, as opposed to a graph or an engine."""
    has_suffix = Path(model).suffix.lower() in CHECKPOINT_SUFFIXES
    return has_suffix or os.path.isdir(model) or is_hub_name(model)  # noqa: PTH112 (never raises)
