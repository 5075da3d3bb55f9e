"""CLIP's text tower, from a checkpoint to the file that `TextEncoder` runs."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
import onnx

from edgecal.exporters.graph.builder import Builder
from edgecal.exporters.sources.checkpoints.checkpoint import Checkpoint
from edgecal.exporters.sources.checkpoints.clip import encoder, layer_norm
from edgecal.exporters.sources.checkpoints.weights import Weights
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.errors import EdgecalError, needs_extra
from edgecal.runtime.formats import text_encoder
from edgecal.runtime.formats.text_encoder import TextEncoderInfo

CLIP = "openai/clip-vit-base-patch32"
# Both have CLIP's vocabulary and merges, which a YOLO-World checkpoint lacks.
_TOKENIZER_SOURCES = (CLIP, "google/owlvit-base-patch32")
_TOKEN_TABLE = "text_model.embeddings.token_embedding.weight"
_START, _END = "<|startoftext|>", "<|endoftext|>"
# How CLIP cuts text before byte-pair encoding: contractions, words, single digits and punctuation.
_PIECES = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
# Added to the attention's logits, this hides later tokens.
_HIDDEN = -1e9


@dataclass(frozen=True)
class TextTower:
    checkpoint: Checkpoint
    weights: Weights
    tokenizer_source: Checkpoint | None
    """Where vocab.json and merges.txt are, or None for CLIP's own from the hub."""

    @classmethod
    def find(cls, detector: Checkpoint | None, text_model: PathLike | None) -> "TextTower":
        """The tower inside `detector`; failing that, the one in `text_model` or CLIP ViT-B/32's."""
        named = None if text_model is None else Checkpoint(text_model)
        if detector is not None and (own := cls._inside(detector, named)):
            return own
        try:
            tower = cls._inside(named or Checkpoint(CLIP), None)
        except EdgecalError as error:
            raise EdgecalError(
                f"Encoding the prompts needs CLIP. {error} --text-model takes CLIP's folder; "
                "--text-embeddings takes embeddings that were made elsewhere."
            ) from error
        if tower is None:
            raise EdgecalError(f"{text_model} holds no CLIP text tower. Give --text-model a copy of {CLIP}.")
        return tower

    @classmethod
    def _inside(cls, checkpoint: Checkpoint, tokenizer_source: Checkpoint | None) -> "TextTower | None":
        table = next((name for name in checkpoint.weights if name.endswith(_TOKEN_TABLE)), None)
        if table is None:
            return None
        weights = checkpoint.weights.under(table.removesuffix(_TOKEN_TABLE))
        source = tokenizer_source or (checkpoint if checkpoint.is_folder else None)
        return cls(checkpoint, weights.only("text_model.", "text_projection."), source)

    @cached_property
    def digest(self) -> str:
        return self.weights.digest()

    def encoder(self) -> bytes:
        """The whole text encoder's file."""
        tower, graph = self.weights.under("text_model."), Builder("text")
        config = self.checkpoint.config.text_config or self.checkpoint.config
        positions = tower["embeddings.position_embedding.weight"]
        table, projection = self.weights[_TOKEN_TABLE], self.weights["text_projection.weight"]
        tokenizer = self._tokenizer(len(table))
        max_tokens, width = positions.shape

        tokens = graph.input(text_encoder.TOKENS, ("prompts", "length"), np.int64)
        shape = tokens.op("Shape")
        places = graph.op("Range", 0, shape.take(1), 1)
        rows = (graph.constant(table).take(tokens) + graph.constant(positions).take(places)).reshape(
            -1, width
        )
        mask = (places > places.unsqueeze(1)).where(_HIDDEN, 0.0)
        by_head = graph.concat([shape, [config.heads(width), -1]])
        rows = encoder(rows, tower.under("encoder."), config, by_head, mask)
        # The end token has the highest number, and its state stands for the whole prompt.
        ends = tokens.cast().op("ArgMax", axis=1, keepdims=0)
        pooled = rows.take(graph.op("Range", 0, shape.take(0), 1) * shape.take(1) + ends)
        embeddings = layer_norm(pooled, tower.under("final_layer_norm.")) @ projection.T
        unit = embeddings.op("LpNormalization", axis=1)
        graph.output(text_encoder.EMBEDDINGS, unit, ("prompts", len(projection)))

        model = graph.model()
        info = msgspec.json.encode(TextEncoderInfo(weights=self.digest, max_tokens=max_tokens)).decode()
        onnx.helper.set_model_props(
            model, {text_encoder.TOKENIZER_KEY: tokenizer, text_encoder.METADATA_KEY: info}
        )
        return model.SerializeToString()

    def _tokenizer(self, vocabulary_size: int) -> str:
        with needs_extra("checkpoints", "Encoding the prompts"):
            from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
        vocabulary, merges = self._tokenizer_files()
        try:
            tokenizer = Tokenizer(
                models.BPE.from_file(str(vocabulary), str(merges), end_of_word_suffix="</w>")
            )
        except Exception as error:  # The library raises plain Exception.
            raise EdgecalError(f"Cannot read the tokenizer in {vocabulary.parent}: {error}.") from error
        marks = {_START: vocabulary_size - 2, _END: vocabulary_size - 1}
        if any(tokenizer.token_to_id(mark) != number for mark, number in marks.items()):
            raise EdgecalError(
                f"{vocabulary} is not the vocabulary of the text tower in {self.weights.origin}, "
                f"which has {vocabulary_size} tokens. Give --text-model the folder of its own CLIP."
            )
        tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
        pieces = pre_tokenizers.Split(Regex(_PIECES), behavior="removed", invert=True)
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pieces, as_bytes])
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{_START} $A {_END}", special_tokens=list(marks.items())
        )
        return tokenizer.to_str()

    def _tokenizer_files(self) -> tuple[Path, Path]:
        sources = (
            [self.tokenizer_source] if self.tokenizer_source else list(map(Checkpoint, _TOKENIZER_SOURCES))
        )
        for download in (False, True):
            for source in sources:
                vocabulary = source.file("vocab.json", download)
                if vocabulary and (merges := source.file("merges.txt", download)):
                    return vocabulary, merges
        raise EdgecalError(
            f"Encoding the prompts needs CLIP's vocab.json and merges.txt, and {sources[0].name} did not "
            "give them. Give --text-model a folder that holds both, or use --text-embeddings."
        )
