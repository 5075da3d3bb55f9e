"""A user's detector, brought into one form: static shapes, one image in, scores and boxes out."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import onnx
from onnx import numpy_helper

from edgecal.exporters.graph.builder import Builder
from edgecal.exporters.graph.editing import rebuild, simplify
from edgecal.exporters.sources.checkpoints.text_tower import TextTower
from edgecal.exporters.sources.layouts import Layout
from edgecal.exporters.sources.vocabulary import read_embeddings
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import NAME, Identity
from edgecal.runtime.formats.spec import TEXT
from edgecal.runtime.formats.text_encoder import TextEncoder


@dataclass(frozen=True)
class Prompts:
    """Class names with their embeddings, and where those came from."""

    names: tuple[str, ...]
    embeddings: np.ndarray
    template: str = NAME
    tower: TextTower | None = None

    @classmethod
    def encoded(cls, names: tuple[str, ...], template: str, tower: TextTower) -> "Prompts":
        return cls(names, TextEncoder(tower.encoder()).encode(names, template), template, tower)

    @classmethod
    def from_file(cls, names: tuple[str, ...], path: PathLike, template: str | None) -> "Prompts":
        if template is not None:
            raise EdgecalError(
                "--text-embeddings are encoded already, so --template cannot apply. Leave it out."
            )
        embeddings = read_embeddings(path)
        if len(embeddings) != len(names):
            raise EdgecalError(
                f"Expected one embedding for each of the {len(names)} prompts; {path} has {len(embeddings)}. "
                "If its last row is the padding prompt's, add --add-padding."
            )
        return cls(names, embeddings)

    def require_width(self, width: int, model: str) -> None:
        if self.embeddings.shape[1] != width:
            raise EdgecalError(
                f"{model} takes text embeddings {width} wide, and these are {self.embeddings.shape[1]} wide. "
                "Use the text model that it was trained with: CLIP ViT-B/32 gives 512, and ViT-L/14 768."
            )

    def bind(self, weights: str) -> str:
        """The hash of a detector's weights together with all that decides what a name means to it."""
        meaning = self.tower.digest.encode() if self.tower else self.embeddings.tobytes()
        return hashlib.sha256(weights.encode() + meaning).hexdigest()


@dataclass(frozen=True)
class OpenVocabulary:
    """How a source's scores depend on its prompts."""

    layout: Callable[[int], Layout]
    """The detector for that many prompts, with their embeddings as a second input, TEXT."""
    prompts: Prompts
    weights: str
    """The hash of the detector alone."""
    prompts_interact: bool
    fixed_count: int | None = None
    """The only count of prompts that the graph takes, if it has one built in."""

    @property
    def embeddings(self) -> np.ndarray:
        return self.prompts.embeddings

    @property
    def width(self) -> int:
        return self.embeddings.shape[1]

    @property
    def encoder(self) -> Callable[[], bytes] | None:
        """What makes the text encoder's file, unless the embeddings were given."""
        return self.prompts.tower.encoder if self.prompts.tower else None

    @property
    def encoder_hash(self) -> str | None:
        return self.prompts.tower.digest if self.prompts.tower else None

    def graph(self, prompts: int) -> onnx.ModelProto:
        return simplify(self.layout(prompts).model)

    def fixed(self, embeddings: np.ndarray) -> Layout:
        """The detector with these embeddings built in."""
        layout, graph = self.layout(len(embeddings)), Builder()
        graph.constants.append(numpy_helper.from_array(embeddings.astype(np.float32), TEXT))
        model = rebuild(layout.model, graph, inputs=layout.model.graph.input[:1])
        return replace(layout, model=simplify(model))


@dataclass(frozen=True)
class Source:
    layout: Layout
    identity: Identity
    """At the size that the source graph runs at."""
    text: OpenVocabulary | None = None
    """None if the prompts are built in for good."""

    def with_embeddings(self, names: tuple[str, ...], embeddings: np.ndarray) -> "Source":
        """The same open-vocabulary detector with other prompts."""
        assert self.text is not None
        text = replace(
            self.text, prompts=replace(self.text.prompts, names=tuple(names), embeddings=embeddings)
        )
        weights = text.prompts.bind(text.weights)
        identity = msgspec.structs.replace(self.identity, weights=weights, vocabulary=tuple(names))
        return Source(text.fixed(embeddings), identity, text)
