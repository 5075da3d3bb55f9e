"""From a user's model file to a checked, self-describing ONNX file."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from dataclasses import replace as replace_option
from pathlib import Path

import numpy as np
import onnx
from msgspec.structs import replace

from edgecal.exporters.assemble import Exported, assemble, resize_refusal
from edgecal.exporters.check import check_close, check_exact, check_frames, check_frozen
from edgecal.exporters.deploy.freeze import freeze
from edgecal.exporters.deploy.options import FrozenOptions
from edgecal.exporters.deploy.split import tail_alone
from edgecal.exporters.options import GraphOptions
from edgecal.exporters.sources.head import find_head
from edgecal.exporters.sources.loading import from_ultralytics, load_model
from edgecal.exporters.sources.source import given_names, read_source
from edgecal.runtime.adaptation.regressor import Regressor
from edgecal.runtime.calibration.calibrator import Calibrator
from edgecal.runtime.common import kinds
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.outputs import Output, Outputs
from edgecal.runtime.engine.reference import Reference, reference_path
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import Identity
from edgecal.runtime.formats.spec import METADATA_KEY, ModelSpec
from edgecal.runtime.frames.images import Frame, load_picture
from edgecal.runtime.frames.letterbox import letterbox

RANGE_FRAMES = 64
_NO_FLOOR = 1e-6


@dataclass(frozen=True)
class ModelFiles:
    """Where an export goes."""

    model: Output
    reference: Output | None = None
    """The file that `verify` needs, for a model that becomes an engine."""

    @classmethod
    def claim(cls, outputs: Outputs, path: PathLike) -> "ModelFiles":
        if Path(path).suffix != ".onnx":
            raise EdgecalError(f"The model's name must end in .onnx; got {path}.")
        return cls(outputs.claim(path, kinds.MODEL))

    def with_reference(self, outputs: Outputs, spec: ModelSpec) -> "ModelFiles":
        if not spec.profile.builds_engine:
            return self
        return ModelFiles(self.model, outputs.claim(reference_path(self.model), kinds.REFERENCE))


def build_graph(path: PathLike, options: GraphOptions, images: Sequence[Frame] = ()) -> Exported:
    """The calibrated graph of a source model, or an exported model as it is. INT8 needs `images`."""
    is_checkpoint = Path(path).suffix == ".pt"
    model = from_ultralytics(path, given_names(options), options) if is_checkpoint else load_model(path)
    for entry in model.metadata_props:
        if entry.key == METADATA_KEY:
            return _as_exported(Exported(model, ModelSpec.decode(entry.value, str(path))), options, path)
    precision = options.precision or "fp32"
    operators = {node.op_type for node in model.graph.node}
    if any("Quantize" in name for name in operators) and (
        precision != "fp32" or options.profile.builds_engine
    ):
        raise EdgecalError(
            f"{path} is quantised already, so it exports only as it is, for the cpu target. "
            "For another target or precision, start from the FP32 model."
        )
    if precision == "int8" and not len(images):
        raise EdgecalError("INT8 takes its ranges from your own images. Name some with --images.")

    source = read_source(model, path, options)
    head, identity = find_head(source.layout), source.identity
    in_fp32 = replace_option(options, precision="fp32")
    # Made-up frames score low, so the check lowers the floor until they fill the budget.
    unfloored = replace(identity, budget=replace(identity.budget, floor=_NO_FLOOR))
    check_exact(assemble(source, head, unfloored, in_fp32), source)
    if options.input_size not in (None, identity.input_size):
        if head is None:
            raise resize_refusal(source)
        identity = replace(identity, input_size=options.input_size)
    exact = assemble(source, head, identity, in_fp32)
    if precision == "fp32":
        return exact
    frames = _letterboxed(spread(images, RANGE_FRAMES if precision == "int8" else 4), identity)
    exported = assemble(source, head, identity, options, frames)
    check_close(exported, exact, frames[:4] or check_frames(identity))
    return exported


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
        if frozen:
            raise EdgecalError(
                "A frozen model cannot adapt, so it takes no regressor. Leave one of them out."
            )
        if mismatch := Regressor(regressor).mismatch(spec.identity, spec.calibrator):
            raise EdgecalError(f"The regressor does not belong with this model: {mismatch}.")
        spec = replace(spec, regressor=regressor)
    if frozen:
        original = Exported(model, spec)
        model, spec = freeze(model, spec, frozen)
        check_frozen(model, spec, original)
    if spec.profile.separate_tail:
        spec = replace(spec, tail=tail_alone(model).SerializeToString())
    onnx.helper.set_model_props(model, {METADATA_KEY: spec.encode()})
    with output.model.scratch() as scratch:
        scratch.write_bytes(model.SerializeToString())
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


def _as_exported(exported: Exported, options: GraphOptions, path: PathLike) -> Exported:
    spec = exported.spec
    if spec.frozen:
        raise EdgecalError(
            f"{path} is frozen. Start from the source model, or from an export without --frozen."
        )
    spec.refuse_changes(options.given(), str(path))
    return exported
