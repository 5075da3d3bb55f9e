"""Named tensors that are read only when they are asked for."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from itertools import count, takewhile

import numpy as np

from edgecal.runtime.errors import EdgecalError

Loader = Callable[[], np.ndarray]


class Weights:
    """A state dict of float32 arrays, or the part of one that lies under a prefix."""

    def __init__(self, loaders: Mapping[str, Loader], origin: str, prefix: str = "") -> None:
        self.loaders, self.origin, self._prefix = loaders, origin, prefix

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.loaders:
            raise EdgecalError(
                f"{self.origin} lacks the tensor {self._prefix}{name}, so it is not a whole model of the "
                "usual design. Download it again, or export it to ONNX with the code that trained it."
            )
        tensor = self.loaders[name]().astype(np.float32, copy=False)
        if not np.isfinite(tensor).all():
            raise EdgecalError(
                f"The tensor {self._prefix}{name} in {self.origin} holds NaN or infinity: the file is "
                "damaged, or its training diverged. Use another checkpoint."
            )
        return tensor

    def __contains__(self, name: str) -> bool:
        return name in self.loaders

    def __iter__(self) -> Iterator[str]:
        return iter(self.loaders)

    def under(self, prefix: str) -> "Weights":
        """The tensors whose names begin with `prefix`, by the rest of their names."""
        inner = {name.removeprefix(prefix): load for name, load in self.only(prefix).loaders.items()}
        return Weights(inner, self.origin, self._prefix + prefix)

    def only(self, *prefixes: str) -> "Weights":
        """The tensors whose names begin with any of `prefixes`, by their whole names."""
        kept = {name: load for name, load in self.loaders.items() if name.startswith(prefixes)}
        return Weights(kept, self.origin, self._prefix)

    def numbered(self, prefix: str) -> "list[Weights]":
        """The parts under `prefix` and 0, 1, 2 and so on."""
        parts = (self.under(f"{prefix}{number}.") for number in count())
        return list(takewhile(lambda part: part.loaders, parts))

    def digest(self) -> str:
        """SHA-256 of the learnt values alone, so that names, file format and counters do not matter."""
        unlearnt = ("num_batches_tracked", "position_ids", "dfl.conv.weight")
        tensors = (self[name] for name in self if not name.endswith(unlearnt))
        digests = sorted(hashlib.sha256(tensor.tobytes()).digest() for tensor in tensors)
        return hashlib.sha256(b"".join(digests)).hexdigest()
