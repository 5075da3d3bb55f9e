"""From a user's words to a model's description with those prompts, and the calibration that they keep."""

import os
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from edgecal.runtime.calibration.calibrator import Calibrator
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import is_padding, name_key
from edgecal.runtime.formats.spec import ModelSpec
from edgecal.runtime.formats.text_encoder import TextEncoder, encoder_path
from edgecal.runtime.formats.vocabulary import read_classes
from edgecal.runtime.inference.forks import guard_against_forks
from edgecal.runtime.prompts.files import SUFFIX, Prompts

AnyPrompts = Iterable[str] | PathLike | Prompts

# 8 MB at CLIP's width. Past this many, the embedding that was used longest ago is forgotten.
_MOST_REMEMBERED = 4096
# The cosine above which two embeddings are one, rounded differently.
_SAME_EMBEDDING = 0.999


class PromptBook:
    """The embeddings that a model has met, and its text encoder, which is opened only for new words."""

    def __init__(self, spec: ModelSpec, model: PathLike | None, threads: int | None = None) -> None:
        if spec.prompts is None or spec.frozen:
            raise EdgecalError(
                "This model's prompts are fixed. To change them on the device, export it with "
                "--max-prompts and without --frozen."
            )
        self._spec, self._live, self._threads = spec, spec.prompts, threads
        self._encoder_file = None if model is None else encoder_path(model)
        self._encoder: TextEncoder | None = None
        vocabulary = spec.identity.vocabulary
        rows = spec.prompts.rows(len(vocabulary))
        self._own = dict(zip(map(_text_key, vocabulary), rows, strict=True))
        self._width, self._padding = rows.shape[1], tuple(filter(is_padding, vocabulary))
        self._takes_unit_rows = np.allclose(rows, _unit(rows), atol=1e-3)
        self._recent: dict[str, np.ndarray] = {}
        self._lock = threading.Lock()
        guard_against_forks(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def embed(self, prompts: AnyPrompts) -> Prompts:
        """The prompts with their embeddings. Only text and paths can name a file; a list is always words."""
        if isinstance(prompts, str | os.PathLike) and Path(prompts).suffix.lower() == SUFFIX:
            prompts = Prompts.load(prompts)
        if isinstance(prompts, Prompts):
            self._refuse_foreign(prompts)
            rows = _unit(prompts.embeddings) if self._takes_unit_rows else prompts.embeddings
            names, given = self._checked(prompts.names), dict(zip(prompts.names, rows, strict=True))
        else:
            words = prompts if isinstance(prompts, str | os.PathLike) else _as_words(prompts)
            names, given = self._checked(read_classes(words)), {}
        with self._lock:
            known = {**self._recent, **{_text_key(name): row for name, row in given.items()}, **self._own}
            if new := [name for name in names if _text_key(name) not in known]:
                known |= dict(zip(map(_text_key, new), self._encode(new), strict=True))
            for key in map(_text_key, names):
                self._recent.pop(key, None)
                self._recent[key] = known[key]
            for key in list(self._recent)[:-_MOST_REMEMBERED]:
                del self._recent[key]
        rows = np.stack([known[_text_key(name)] for name in names])
        return Prompts(names, rows, self._live.encoder, self._spec.identity.template)

    def spec_for(self, prompts: Prompts, calibrator: Calibrator | None) -> ModelSpec:
        """The model with these prompts, and with `calibrator` carried over to them."""
        vocabulary = prompts.names + self._padding
        rows = np.vstack([prompts.embeddings, *(self._own[_text_key(blank)] for blank in self._padding)])
        spec = replace(
            self._spec,
            identity=replace(self._spec.identity, vocabulary=vocabulary),
            prompts=replace(self._live, embeddings=rows.astype("<f4").tobytes()),
        )
        return replace(spec, calibrator=calibrator and carried_over(calibrator, spec))

    def _checked(self, given: Sequence[str]) -> tuple[str, ...]:
        names = tuple(name for name in given if not is_padding(name))
        if not 1 <= len(names) <= self._live.max_prompts:
            raise EdgecalError(
                f"This model takes 1 to {self._live.max_prompts} prompts; got {len(names)}. "
                "For more, export it with a higher --max-prompts."
            )
        counts = Counter(map(name_key, names))
        if twice := [name for name in names if counts[name_key(name)] > 1]:
            raise EdgecalError(f"The prompt {twice[0]!r} is given twice. Give each once.")
        return names

    def _refuse_foreign(self, prompts: Prompts) -> None:
        remedy = "Encode the words for this model with 'edgecal encode'."
        other_encoder = prompts.encoder and self._live.encoder and prompts.encoder != self._live.encoder
        if other_encoder or prompts.embeddings.shape[1] != self._width:
            raise EdgecalError(f"These prompts were made by another model's text encoder. {remedy}")
        if prompts.template not in (None, self._spec.identity.template):
            raise EdgecalError(
                f"These prompts were made with the template {prompts.template!r}, but this model uses "
                f"{self._spec.identity.template!r}. {remedy}"
            )
        for name, row in zip(prompts.names, prompts.embeddings, strict=True):
            if _unit(row) @ _unit(self._own.get(_text_key(name), row)) < _SAME_EMBEDDING:
                raise EdgecalError(
                    f"The model was exported with another embedding for {name!r}, and calibration goes by "
                    "name. Give the new one a name of its own."
                )

    def _encode(self, names: list[str]) -> np.ndarray:
        if self._encoder is None:
            if self._live.encoder is None:
                raise EdgecalError(
                    f"This model was exported without a text encoder, so it cannot read the new prompt "
                    f"{names[0]!r}. Pass Prompts(names, embeddings), or a file saved from that."
                )
            if self._encoder_file is None or not self._encoder_file.is_file():
                raise EdgecalError(
                    f"The new prompt {names[0]!r} needs the text encoder, "
                    f"{self._encoder_file or 'NAME.text.onnx'}, beside the model. Copy it from the export, "
                    "or use a file from 'edgecal encode'."
                )
            encoder = TextEncoder(self._encoder_file, self._threads)
            if encoder.weights != self._live.encoder:
                raise EdgecalError(
                    f"The text encoder {self._encoder_file} belongs to another model. "
                    "Copy the one that was exported with this model."
                )
            self._encoder = encoder
        return self._encoder.encode(names, self._spec.identity.template)


def carried_over(calibrator: Calibrator, spec: ModelSpec) -> Calibrator:
    """For the prompts of `spec`: those that are kept keep their curves, and new ones get the shared one."""
    names, interact = spec.identity.vocabulary, spec.prompts is None or spec.prompts.interact
    carried = calibrator.for_classes(names, scores_unchanged=not interact)
    # Classes are matched loosely, but "hotdog" and "hot dog" are different prompts.
    fitted = {name_key(name): _text_key(name) for name in calibrator.class_names}
    if any(fitted.get(name_key(name), _text_key(name)) != _text_key(name) for name in names):
        carried = carried.without_promises("a prompt is spelt differently")
    return replace(carried, identity=calibrator.identity and spec.identity)


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def _text_key(name: str) -> str:
    """CLIP's tokenizer drops case and spare spaces, and nothing else."""
    return " ".join(name.lower().split())


def _as_words(prompts: Iterable[str]) -> list[str]:
    words = list(prompts) if isinstance(prompts, Iterable) else [prompts]
    for word in words:
        if not isinstance(word, str):
            raise EdgecalError(f"Each prompt must be text; got {type(word).__name__}.")
    return words
