"""Ultralytics' .pt files, which hold a whole pickled model: its tensors, layers and stored prompts."""

from dataclasses import dataclass, field
from typing import Any

from edgecal.exporters.sources.checkpoints.torch_files import Record, Tensor
from edgecal.runtime.formats.vocabulary import ordered_names

# No detector comes near these, and a file whose modules hold each other would never end.
_MOST_MODULES = 20_000
_LONGEST_PATH = 500


@dataclass(frozen=True)
class PickledModel:
    """All of it is empty for a file of another kind."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    """As in its state dict."""
    layers: dict[str, str] = field(default_factory=dict)
    """Each module's class, by its path."""
    names: tuple[str, ...] | None = None
    embeddings: Tensor | None = None
    """Those of `names`, in a YOLO-World model."""
    input_size: tuple[int, int] | None = None

    @classmethod
    def find(cls, saved: Any) -> "PickledModel":
        # Ultralytics too prefers the averaged weights of a training checkpoint.
        model = (saved.get("ema") or saved.get("model")) if isinstance(saved, dict) else None
        if not isinstance(model, Record):
            return cls()
        tensors: dict[str, Tensor] = {}
        layers: dict[str, str] = {}
        pending = [("", model)]
        while pending and len(layers) < _MOST_MODULES:
            path, module = pending.pop()
            layers[path.rstrip(".")] = module.kind
            tensors |= dict(_members(module, path, Tensor, "_parameters", "_buffers"))
            if len(path) < _LONGEST_PATH:
                pending += [(f"{name}.", child) for name, child in _members(module, path, Record, "_modules")]
        embeddings, training = model.attribute("txt_feats"), saved.get("train_args")
        side = training.get("imgsz") if isinstance(training, dict) else None
        return cls(
            tensors,
            layers,
            ordered_names(model.attribute("names")),
            embeddings if isinstance(embeddings, Tensor) else None,
            (side, side) if isinstance(side, int) and side in range(64, 4097, 32) else None,
        )


def _members(module: Record, path: str, kind: type, *groups: str) -> list[tuple[str, Any]]:
    tables = [table for table in map(module.attribute, groups) if isinstance(table, dict)]
    return [(f"{path}{name}", x) for table in tables for name, x in table.items() if isinstance(x, kind)]
