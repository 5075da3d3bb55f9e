"""Prompts with their embeddings, and the small file that carries them to a device."""

from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from edgecal.runtime.common.files import PathLike, decode_versioned, read_arrays
from edgecal.runtime.common.kinds import npz_kind
from edgecal.runtime.common.outputs import as_output
from edgecal.runtime.errors import EdgecalError

VERSION = 1
SUFFIX = ".npz"
KIND = npz_kind("prompts file", "info", "embeddings")


class _Info(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format: str = "edgecal.prompts"
    version: int = VERSION
    names: tuple[str, ...]
    encoder: str | None = None
    template: str | None = None


@dataclass(frozen=True, eq=False)
class Prompts:
    """Class names with their text embeddings, which a detector takes without a text encoder.

    Raises:
        EdgecalError: There is not one finite, non-zero row of numbers per name.
    """

    names: tuple[str, ...]
    embeddings: np.ndarray
    """One row per name."""
    encoder: str | None = None
    """The hash of the text encoder that made them, if it is known."""
    template: str | None = None
    """The sentence that each name was put in, if it is known."""

    def __post_init__(self) -> None:
        rows = np.asarray(self.embeddings)
        if rows.ndim != 2 or len(rows) != len(self.names) or rows.dtype.kind not in "fiu":
            raise EdgecalError(
                f"Expected one row of numbers for each of {len(self.names)} prompts; the embeddings are "
                f"{rows.dtype} of shape {rows.shape}."
            )
        lengths = np.linalg.norm(rows.astype(np.float32), axis=1)
        if not (np.isfinite(lengths) & (lengths > 0)).all():
            raise EdgecalError("A prompt's embedding is NaN, infinite or all zeros. Encode the words again.")
        object.__setattr__(self, "names", tuple(self.names))
        object.__setattr__(self, "embeddings", rows.astype(np.float32))

    @property
    def data(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "kind": "prompts",
            "names": list(self.names),
            "template": self.template,
            "encoder": self.encoder,
        }

    @classmethod
    def load(cls, path: PathLike) -> "Prompts":
        """Read a file that `edgecal encode` wrote, or raise EdgecalError."""
        arrays = read_arrays(path, "prompts file")
        if not {"info", "embeddings"} <= arrays.keys():
            raise EdgecalError(f"{path} is not a prompts file. Make one with 'edgecal encode'.")
        info = decode_versioned(arrays["info"].tobytes(), _Info, "prompts", VERSION, f"The file {path}")
        return cls(info.names, arrays["embeddings"], info.encoder, info.template)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the file, or raise EdgecalError. Only with `overwrite` may it replace another kind."""
        info = msgspec.json.encode(_Info(names=self.names, encoder=self.encoder, template=self.template))
        with as_output(path, KIND, overwrite).open() as file:
            np.savez(file, info=np.frombuffer(info, np.uint8), embeddings=self.embeddings)
