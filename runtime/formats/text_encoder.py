"""A text encoder as one ONNX file: CLIP's text tower, with its tokenizer in the metadata."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from edgecal.runtime.backends.ort import open_session
from edgecal.runtime.common.files import PathLike, decode_versioned
from edgecal.runtime.common.kinds import onnx_kind
from edgecal.runtime.errors import EdgecalError, needs_extra
from edgecal.runtime.formats.identity import NAME, is_padding

VERSION = 1
METADATA_KEY = "edgecal.text"
TOKENIZER_KEY = "edgecal.tokenizer"  # The JSON of the `tokenizers` library.
TOKENS = "tokens"  # int64 (prompts, length): start, words, end, then zeros
EMBEDDINGS = "embeddings"  # float32 (prompts, width), each row of length 1
KIND = onnx_kind("text encoder", "text-encoder")

# Bounds the memory that a large vocabulary takes.
_PROMPTS_PER_RUN = 64
_LONGEST_QUOTE = 80


def encoder_path(model: PathLike) -> Path:
    """Where a model or an engine with live prompts has its text encoder."""
    return Path(model).with_suffix(".text.onnx")


class TextEncoderInfo(msgspec.Struct, frozen=True, kw_only=True):
    format: str = "edgecal.text-encoder"
    version: int = VERSION
    weights: str
    """SHA-256 of the tower's weights."""
    max_tokens: int
    """With the start and end tokens."""


class TextEncoder:
    """Turns class names into the embeddings that an open-vocabulary detector takes."""

    def __init__(self, model: PathLike | bytes, threads: int | None = None) -> None:
        with needs_extra("prompts", "Encoding words"):
            from tokenizers import Tokenizer
        what = "The text encoder" if isinstance(model, bytes) else f"The text encoder {model}"
        # It runs once for a few words, so optimising it would take longer than it saves.
        self._session = open_session(model, threads=threads, optimise=False)
        metadata = self._session.get_modelmeta().custom_metadata_map
        info = decode_versioned(
            metadata.get(METADATA_KEY, "{}"), TextEncoderInfo, "text-encoder", VERSION, what
        )
        self.weights, self._max_tokens = info.weights, info.max_tokens
        try:
            self._tokenizer = Tokenizer.from_str(metadata[TOKENIZER_KEY])
        except Exception as error:  # The library raises plain Exception.
            raise EdgecalError(f"{what} has no usable tokenizer ({error}). Export it again.") from error
        # A user's words are only ever words, even if they spell the end token.
        self._tokenizer.encode_special_tokens = True

    def encode(self, names: Sequence[str], template: str = NAME) -> np.ndarray:
        """One row of length 1 per name. The blank padding prompt does not go through the template."""
        rows = [self._tokens("" if is_padding(name) else template.replace(NAME, name)) for name in names]
        parts = []
        for first in range(0, len(rows), _PROMPTS_PER_RUN):
            batch = rows[first : first + _PROMPTS_PER_RUN]
            length = max(map(len, batch))
            tokens = np.array([np.pad(row, (0, length - len(row))) for row in batch], np.int64)
            parts.append(self._session.run([EMBEDDINGS], {TOKENS: tokens})[0])
        return np.concatenate(parts)

    def _tokens(self, prompt: str) -> list[int]:
        try:
            tokens: list[int] = self._tokenizer.encode(prompt).ids
        except (TypeError, UnicodeError) as error:
            raise EdgecalError(f"The prompt {prompt[:_LONGEST_QUOTE]!a} is not valid Unicode.") from error
        if len(tokens) > self._max_tokens:
            raise EdgecalError(
                f"The prompt {prompt[:_LONGEST_QUOTE]!r} takes {len(tokens)} tokens, and this model reads "
                f"at most {self._max_tokens}. Use fewer words."
            )
        return tokens
