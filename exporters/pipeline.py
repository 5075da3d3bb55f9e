"""From a user's model file to a checked, self-describing ONNX file."""

import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from dataclasses import replace as replace_option
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from msgspec.structs import replace

from edgecal.exporters.assemble import Exported, assemble, resize_refusal
from edgecal.exporters.check import check_close, check_exact, check_frames, resized_source
from edgecal.exporters.deploy.freeze import freeze
from edgecal.exporters.deploy.options import FrozenOptions
from edgecal.exporters.deploy.split import tail_alone
from edgecal.exporters.options import GraphOptions
from edgecal.exporters.sources.from_checkpoint import read_checkpoint
from edgecal.exporters.sources.from_graph import read_graph
from edgecal.exporters.sources.head import Level, find_head
from edgecal.exporters.sources.loading import load_model
from edgecal.exporters.sources.naming import is_checkpoint
from edgecal.exporters.sources.source import Source
from edgecal.runtime.adaptation.regressor import Regressor
from edgecal.runtime.calibration.calibrator import Calibrator
from edgecal.runtime.common import kinds
from edgecal.runtime.common.files import PathLike, read_bytes
from edgecal.runtime.common.outputs import Output, Outputs
from edgecal.runtime.engine.reference import Reference, reference_path
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats import text_encoder
from edgecal.runtime.formats.identity import Identity
from edgecal.runtime.formats.spec import METADATA_KEY, ModelSpec
from edgecal.runtime.formats.text_encoder import encoder_path
from edgecal.runtime.frames.images import Frame, load_picture
from edgecal.runtime.frames.letterbox import Placement, letterbox

RANGE_FRAMES = 64
_NO_FLOOR = 1e-6


@dataclass(frozen=True, kw_only=True)
class Built(Exported):
    """A graph that has passed its checks."""

    source_size: tuple[int, int]
    """The input size before any resizing."""


@dataclass(frozen=True)
class ModelFiles:
    """Where an export goes."""

    model: Output
    reference: Output | None = None
    """The file that `verify` needs, for a model that becomes an engine."""
    encoder: Output | None = None
    """The text encoder, for a model with live prompts."""

    @classmethod
    def claim(cls, outputs: Outputs, path: PathLike) -> "ModelFiles":
        if Path(path).suffix != ".onnx":
            raise EdgecalError(f"The model's name must end in .onnx; got {path}.")
        return cls(outputs.claim(path, kinds.MODEL))

    def with_reference(self, outputs: Outputs, spec: ModelSpec) -> "ModelFiles":
        """With the files that such a model has beside it."""
        reference = encoder = None
        if spec.profile.builds_engine:
            reference = outputs.claim(reference_path(self.model), kinds.REFERENCE)
        if spec.prompts and spec.prompts.encoder:
            encoder = outputs.claim(encoder_path(self.model), text_encoder.KIND)
        return ModelFiles(self.model, reference, encoder)


def build_graph(
    path: PathLike,
    options: GraphOptions,
    images: Sequence[Frame] = (),
    *,
    outputs: Outputs | None = None,
    frame_size: tuple[int, int] | None = None,
    usual_size: tuple[int, int] | None = None,
) -> Built:
    """The calibrated graph of a source model, or an exported model as it is. INT8 needs `images`.

    Every file that is read becomes an input of `outputs`. Unless `options` give an input size, a source
    gets `usual_size`, or else the least input that holds frames of `frame_size`, if it can be resized.
    """
    outputs = outputs or Outputs()
    outputs.protect([path, options.classes, options.text_embeddings, *_files_in(path, options.text_model)])
    model = None if is_checkpoint(path) else load_model(path, outputs)
    metadata = {entry.key: entry.value for entry in model.metadata_props} if model else {}
    if model and METADATA_KEY in metadata:
        outputs.protect([encoder_path(path)])
        return _as_exported(model, ModelSpec.decode(metadata[METADATA_KEY], str(path)), options, path)
    _refuse_early(model, options, images, path)

    def read(options: GraphOptions) -> Source:
        return read_graph(model, str(path), options) if model else read_checkpoint(path, options)

    source = read(options)
    own_size, head = source.identity.input_size, find_head(source.layout)
    size = options.input_size or usual_size or own_size
    if size != own_size and head is None and options.input_size is None:
        source = read(replace_option(options, input_size=size))
    if size != source.identity.input_size and head is None:
        raise resize_refusal(source)
    winograd = _check(source, head, source, options, winograd=options.precision in (None, "fp32"))
    if head and size != own_size:
        winograd = _check(source, head, resized_source(source, head, size), options, winograd)
    elif head and frame_size and not (options.input_size or usual_size):
        size, winograd = _fit_to_frames(source, head, frame_size, options, winograd)

    identity = replace(source.identity, input_size=size)
    exported = assemble(source, head, identity, options.in_fp32(), winograd=winograd)
    if options.precision not in (None, "fp32"):
        frames = _letterboxed(spread(images, RANGE_FRAMES if options.precision == "int8" else 4), identity)
        exact, exported = exported, assemble(source, head, identity, options, frames)
        check_close(exported, exact, frames[:4] or check_frames(identity))
    return Built(exported.model, exported.spec, exported.encoder, source_size=own_size)


def _refuse_early(
    model: onnx.ModelProto | None, options: GraphOptions, images: Sequence[Frame], path: PathLike
) -> None:
    is_quantised = model is not None and any("Quantize" in node.op_type for node in model.graph.node)
    if is_quantised and (options.precision not in (None, "fp32") or options.profile.builds_engine):
        raise EdgecalError(
            f"{path} is quantised already, so it exports only as it is, for the cpu target. "
            "For another target or precision, start from the FP32 model."
        )
    if options.precision == "int8" and not len(images):
        raise EdgecalError("INT8 takes its ranges from your own images. Name some with --images.")


def _check(
    source: Source, head: list[Level] | None, reference: Source, options: GraphOptions, winograd: bool
) -> bool:
    """Check the FP32 graph at the reference's size, and say whether it passed with Winograd's convolutions.

    Those round more than direct ones, which a network that magnifies rounding gets instead.
    """
    # Made-up frames score low, so the check lowers the floor until they fill the budget.
    identity = replace(reference.identity, budget=replace(reference.identity.budget, floor=_NO_FLOOR))
    if winograd:
        with suppress(EdgecalError):
            check_exact(assemble(source, head, identity, options.in_fp32()), reference)
            return True
    check_exact(assemble(source, head, identity, options.in_fp32(), winograd=False), reference)
    return False


def _fit_to_frames(
    source: Source, head: list[Level], frame_size: tuple[int, int], options: GraphOptions, winograd: bool
) -> tuple[tuple[int, int], bool]:
    """The least input that holds such a frame at the source's scale, and `_check`'s answer at that size."""
    assert source.layout.grid is not None
    own_size, step = source.identity.input_size, max(*source.layout.grid.strides, 32)
    at = Placement.of(frame_size[1], frame_size[0], source.identity)
    height, width = (max(math.ceil(side / step), 2) * step for side in (at.height, at.width))
    if height * width >= own_size[0] * own_size[1]:
        return own_size, winograd
    try:
        winograd = _check(source, head, resized_source(source, head, (height, width)), options, winograd)
    except EdgecalError:
        # Nobody asked for this size, and the source's own has passed the check.
        return own_size, winograd
    return (height, width), winograd


def _files_in(*folders: PathLike | None) -> list[Path]:
    return [file for folder in folders if folder and os.path.isdir(folder) for file in Path(folder).iterdir()]  # noqa: PTH112


def write_model(
    exported: Exported,
    output: ModelFiles,
    *,
    calibrator: Calibrator | None = None,
    regressor: bytes | None = None,
    frozen: FrozenOptions | None = None,
    images: Sequence[Frame] = (),
) -> ModelSpec:
    """Write the model. `images` are for its reference file, if it gets one."""
    model, spec = exported.model, exported.spec
    if not spec.calibrates and (calibrator or regressor or spec.profile.separate_tail):
        raise EdgecalError(
            "--no-calibration goes with neither a calibrator, a regressor nor the openvino target."
        )
    if calibrator is not None:
        bound = replace(calibrator.bound_to(spec.identity), results_tables=None)
        kept = spec.regressor if spec.calibrator and spec.calibrator.tables == bound.tables else None
        spec = replace(spec, calibrator=bound, regressor=kept)
    if regressor is not None:
        if frozen and frozen.frozen:
            raise EdgecalError(
                "A frozen model cannot adapt, so it takes no regressor. Leave one of them out."
            )
        if mismatch := Regressor(regressor).mismatch(spec.identity, spec.calibrator):
            raise EdgecalError(f"The regressor does not belong with this model: {mismatch}.")
        spec = replace(spec, regressor=regressor)
    if frozen:
        model, spec = freeze(model, spec, frozen)
    if spec.profile.separate_tail:
        spec = replace(spec, tail=tail_alone(model).SerializeToString())
    onnx.helper.set_model_props(model, {METADATA_KEY: spec.encode()})
    # Each file takes its place only when all of them are whole.
    with ExitStack() as unfinished:
        scratch = unfinished.enter_context(output.model.scratch())
        scratch.write_bytes(model.SerializeToString())
        if output.encoder and exported.encoder and not spec.frozen:
            unfinished.enter_context(output.encoder.open()).write(exported.encoder())
        if output.reference is not None:
            Reference.record(scratch, spread(images, Reference.FRAMES)).save(output.reference)
    return spec


@contextmanager
def temporary_export(exported: Exported) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        write_model(exported, ModelFiles(Outputs().claim(Path(folder, "model.onnx"), kinds.MODEL)))
        yield Path(folder, "model.onnx")


def spread(items: Sequence[Frame], most: int) -> list[Frame]:
    """Up to `most` items from all along the sequence."""
    return [items[index] for index in np.linspace(0, len(items) - 1, min(most, len(items))).astype(int)]


def _letterboxed(frames: Sequence[Frame], identity: Identity) -> list[np.ndarray]:
    return [letterbox(load_picture(frame, identity.decode_size).pixels, identity).image for frame in frames]


def _as_exported(model: onnx.ModelProto, spec: ModelSpec, options: GraphOptions, path: PathLike) -> Built:
    if spec.frozen:
        raise EdgecalError(
            f"{path} is frozen. Start from the source model, or from an export without --frozen."
        )
    spec.refuse_changes(options.given(), str(path))
    beside = encoder_path(path)
    encoder = partial(read_bytes, beside, "text encoder") if spec.prompts and beside.is_file() else None
    return Built(model, spec, encoder, source_size=spec.identity.input_size)
