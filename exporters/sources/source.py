"""A user's detector, brought into one form: static shapes, one image in, scores and boxes out."""

import hashlib
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper, version_converter

from edgecal.exporters.graph.builder import OPSET, tensor_info
from edgecal.exporters.graph.editing import dimensions, opset_of, rebuild, simplify
from edgecal.exporters.options import GraphOptions
from edgecal.exporters.sources.layouts import Layout, cut_before_nms, recognise
from edgecal.exporters.sources.loading import weights_hash
from edgecal.exporters.sources.vocabulary import PADDING, fit_to_outputs, names_in_metadata, read_classes
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import Identity
from edgecal.runtime.frames.patterns import pattern_frames

_USUAL_SIZE = (640, 640)


@dataclass(frozen=True)
class Source:
    layout: Layout
    identity: Identity
    """At the size that the source graph runs at."""


def given_names(options: GraphOptions) -> tuple[str, ...] | None:
    if options.classes is None:
        return None
    return read_classes(options.classes) + (PADDING,) * bool(options.add_padding)


def read_source(model: onnx.ModelProto, path: PathLike, options: GraphOptions) -> Source:
    stored = names_in_metadata({entry.key: entry.value for entry in model.metadata_props})
    names = given_names(options) or stored
    if names is None:
        raise EdgecalError(
            f"{path} does not name its classes. Give them in order with --classes: a list, a text file, "
            "a JSON file of prompts, or 'coco'."
        )
    digest = weights_hash(model)
    model = rebuild(cut_before_nms(model), inputs=_true_inputs(model))
    image, *others = sorted(model.graph.input, key=lambda info: len(dimensions(info)) != 4)
    shape = dimensions(image)
    is_float = image.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    if len(shape) != 4 or shape[0] > 1 or shape[1] not in (0, 3) or not is_float:
        raise EdgecalError(
            f"Expected a float32 image input of shape (1, 3, height, width); {path} takes "
            f"{onnx.helper.printable_type(image.type)}. Export it in FP32 with batch 1; "
            "--precision and --batch do the rest."
        )
    size = (shape[2], shape[3]) if all(shape[2:]) else options.input_size or _USUAL_SIZE
    if others or options.text_embeddings is not None:
        embeddings = _text_embeddings(others, options.text_embeddings, len(names), path)
        model.graph.initializer.append(numpy_helper.from_array(embeddings, others[0].name))
        digest = hashlib.sha256(digest.encode() + embeddings.tobytes()).hexdigest()
    model = rebuild(
        model,
        inputs=[tensor_info(image.name, (1, 3, *size))],
        outputs=[end.name for end in model.graph.output],
    )
    try:
        model = simplify(
            version_converter.convert_version(model, OPSET) if opset_of(model) < OPSET else model
        )
    except Exception as error:  # Neither library's errors share another base class.
        raise EdgecalError(f"ONNX Runtime cannot load {path}: {error}") from error
    layout = recognise(model, pattern_frames(*size)[0].transpose(2, 0, 1)[None].astype(np.float32) / 255)
    vocabulary = fit_to_outputs(names, layout.classes, path)
    return Source(layout, Identity(digest, vocabulary, size, layout.preprocessing, options.budget()))


def _true_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Old exporters list every weight as an input too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [info for info in model.graph.input if info.name not in weights]


def _text_embeddings(
    inputs: list[onnx.ValueInfoProto], file: PathLike | None, classes: int, path: PathLike
) -> np.ndarray:
    if len(inputs) != 1 or file is None:
        extra = ", ".join(info.name for info in inputs) or "nothing"
        raise EdgecalError(
            f"Besides the image, {path} takes {extra}. "
            "--text-embeddings FILE.npy fills exactly one such input."
        )
    try:
        embeddings = np.load(file, allow_pickle=False).astype(np.float32)
    except (OSError, ValueError, EOFError, AttributeError) as error:
        raise EdgecalError(f"Cannot read the text embeddings {file} as a .npy array: {error}") from error
    *batch, rows, width = dimensions(inputs[0])
    expected = (rows or classes, width or embeddings.shape[-1])
    if embeddings.shape not in (expected, (1, *expected)) or not np.isfinite(embeddings).all():
        raise EdgecalError(
            f"Expected finite text embeddings of shape {expected}, one row per class name; {file} has "
            f"{embeddings.shape}. If its last row is the padding prompt, add --add-padding."
        )
    return embeddings.reshape(*[1] * len(batch), *expected)
