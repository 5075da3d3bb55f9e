"""A source from a user's ONNX graph.

Shapes narrow down what its outputs mean. Values settle it: a true reading puts nearly every anchor
inside its own box. Failing that, the structure of the head does.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import version_converter

from edgecal.exporters.graph.builder import OPSET, Builder, tensor_info
from edgecal.exporters.graph.editing import dimensions, opset_of, rebuild, runner, simplify
from edgecal.exporters.graph.normalising import normalise, own_name, with_batch_of_one
from edgecal.exporters.options import GraphOptions
from edgecal.exporters.sources import mending, vocabulary
from edgecal.exporters.sources.checkpoints.text_tower import TextTower
from edgecal.exporters.sources.families import FAMILIES
from edgecal.exporters.sources.family import Output
from edgecal.exporters.sources.head import find_head
from edgecal.exporters.sources.layouts import BOXES, SCORES, Grid, Layout, require_finite, standardise
from edgecal.exporters.sources.loading import weights_hash
from edgecal.exporters.sources.source import OpenVocabulary, Prompts, Source
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import NAME, Identity
from edgecal.runtime.formats.spec import TEXT
from edgecal.runtime.formats.vocabulary import read_classes, with_padding
from edgecal.runtime.frames.patterns import pattern_frames

_USUAL_SIZE = (640, 640)
_STRIDE_SETS = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_LEAST_PLAUSIBLE_SHARE = 0.97
_TEXT_OPTIONS = ("max_prompts", "template", "text_model", "text_embeddings")


@dataclass(frozen=True)
class _Graph:
    """A user's graph without NMS, and how to run it."""

    model: onnx.ModelProto
    name: str
    image: onnx.ValueInfoProto
    text: onnx.ValueInfoProto | None
    size: tuple[int, int]
    pose_classes: int | None


def read_graph(model: onnx.ModelProto, name: str, options: GraphOptions) -> Source:
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    mending.refuse_other_tasks(metadata, name)
    stored = vocabulary.names_in_metadata(metadata)
    pose_classes = len(stored) if stored and metadata.get("task") == "pose" else None
    graph = _open(model, name, options, pose_classes)
    names = stored if options.classes is None else read_classes(options.classes)
    if names is None:
        raise EdgecalError(
            f"{name} does not name its classes. Give them in order with --classes: a list, a text, YAML "
            "or JSON file, or 'coco'."
        )
    names = with_padding(names) if options.add_padding else names
    weights, text = weights_hash(model), None
    if graph.text is None:
        layout = _layout(graph, None)
        vocabulary.check_count(names, layout.classes, name)
        if stored and not options.rename_classes:
            vocabulary.check_same_names(names, stored, name)
    else:
        text = _open_vocabulary(graph, graph.text, names, weights, options)
        layout, weights = text.fixed(text.embeddings), text.prompts.bind(weights)
        vocabulary.check_count(names, layout.classes, name)
    template = text.prompts.template if text else NAME
    identity = Identity(weights, names, graph.size, layout.preprocessing, options.budget(), template=template)
    return Source(layout, identity, text)


def _open(model: onnx.ModelProto, name: str, options: GraphOptions, pose_classes: int | None) -> _Graph:
    try:
        model = normalise(model)
    except Exception as error:  # A malformed graph raises every kind.
        raise EdgecalError(f"{name} is not a valid ONNX graph: {error.__cause__ or error}") from error
    model = rebuild(mending.cut_before_nms(model))
    inputs = sorted(model.graph.input, key=lambda info: len(dimensions(info)) != 4)
    shape = dimensions(inputs[0]) if inputs else ()
    is_float = all(info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT for info in inputs)
    if len(shape) != 4 or shape[1] not in (0, 3) or not is_float or len(inputs) > 2:
        taken = ", ".join(f"{own_name(x.name)} ({onnx.helper.printable_type(x.type)})" for x in inputs)
        raise EdgecalError(
            "Expected a float image input of shape (batch, 3, height, width), and at most one more for text "
            f"embeddings; {name} takes {taken or 'nothing'}. {mending.EXPORT_ADVICE}"
        )
    text = inputs[1] if len(inputs) == 2 else None
    if text is None and (needless := [key for key in _TEXT_OPTIONS if key in options.given()]):
        raise EdgecalError(
            f"{name} has its classes built in, so --{needless[0].replace('_', '-')} cannot apply. Start from "
            "a YOLO-World checkpoint (.pt or .pth), OWL-ViT, or a graph with an input for text embeddings."
        )
    size = (shape[2], shape[3]) if all(shape[2:]) else options.input_size or _USUAL_SIZE
    return _Graph(model, name, inputs[0], text, size, pose_classes)


def _open_vocabulary(
    graph: _Graph, text: onnx.ValueInfoProto, names: tuple[str, ...], weights: str, options: GraphOptions
) -> OpenVocabulary:
    count, width = (0, 0, *dimensions(text))[-2:]
    if options.text_embeddings is not None:
        prompts = Prompts.from_file(names, options.text_embeddings, options.template)
    elif options.text_model is not None:
        prompts = Prompts.encoded(names, options.template or NAME, TextTower.find(None, options.text_model))
    else:
        raise EdgecalError(
            f"Besides the image, {graph.name} takes {own_name(text.name)}. If that is for the prompts' "
            "embeddings, give them with --text-embeddings FILE.npy, or name CLIP with --text-model."
        )
    prompts.require_width(width or prompts.embeddings.shape[1], graph.name)
    vocabulary.check_count(names, count or len(names), graph.name)

    @cache
    def layout(rows: int) -> Layout:
        if count not in (0, rows):
            raise EdgecalError(
                f"{Path(graph.name).name} takes exactly {count} prompts, not {rows}. Export it with that "
                "axis dynamic, or give edgecal the checkpoint."
            )
        return _layout(graph, np.resize(prompts.embeddings, (rows, prompts.embeddings.shape[1])))

    return OpenVocabulary(layout, prompts, weights, prompts_interact=True, fixed_count=count or None)


def _layout(graph: _Graph, embeddings: np.ndarray | None) -> Layout:
    """`embeddings` are any that fit the graph's text input, which stays an input."""
    batch = dimensions(graph.image)[0] or 1
    pixels = pattern_frames(*graph.size)[0].transpose(2, 0, 1)[None].astype(np.float32)
    feeds, extra, replaced = {graph.image.name: pixels / 255}, Builder("edgecal/text_input"), {}
    if graph.text is not None and embeddings is not None:
        feeds[TEXT], rows = embeddings, extra.input(TEXT, embeddings.shape)
        has_batch = len(dimensions(graph.text)) == 3
        replaced[graph.text.name] = (rows.op("Expand", [batch, 1, 1]) if has_batch else rows).name
    model = rebuild(
        graph.model,
        extra,
        inputs=[tensor_info(graph.image.name, (batch, 3, *graph.size))],
        outputs=[end.name for end in graph.model.graph.output],
        replace=replaced,
    )
    try:
        model = simplify(
            version_converter.convert_version(model, OPSET) if opset_of(model) < OPSET else model
        )
        batched = feeds | {graph.image.name: np.repeat(pixels / 255, batch, axis=0)}
        outputs = runner(model)(batched)
    except Exception as error:  # Neither library's errors share another base class.
        raise EdgecalError(f"ONNX Runtime cannot run {graph.name}: {error}") from error
    require_finite(outputs, graph.name)
    if batch > 1:
        model = _for_one_image(model, feeds, outputs, graph.name)
    model = mending.attention_as_product(mending.boxes_alone(model, graph.pose_classes))
    return _recognise(model, feeds, graph)


def _for_one_image(
    model: onnx.ModelProto, feeds: Mapping[str, np.ndarray], batched: Mapping[str, np.ndarray], name: str
) -> onnx.ModelProto:
    refusal = EdgecalError(
        f"{name} has its batch size built in, and edgecal cannot undo that. Export it with a batch of 1; "
        "edgecal's own --batch makes a batched model from that."
    )
    try:
        single = simplify(with_batch_of_one(model))
        outputs = runner(single)(feeds)
    except Exception as error:  # ONNX Runtime's errors share no other base class.
        raise refusal from error
    for key, value in outputs.items():
        if value.shape != batched[key][:1].shape or not np.allclose(value, batched[key][:1], 1e-3, 1e-3):
            raise refusal
    return single


def _recognise(model: onnx.ModelProto, feeds: Mapping[str, np.ndarray], source: _Graph) -> Layout:
    shapes = {name: value.shape for name, value in runner(model)(feeds).items()}
    doubtful = []
    for strides in _STRIDE_SETS:
        grid, graph = Grid(source.size, strides), Builder("edgecal/layout", opset_of(model))
        outputs = [Output(graph.value(name), shape) for name, shape in shapes.items()]
        readings = [(family, x) for family in FAMILIES for x in family.readings(outputs, grid)]
        for family, reading in readings:
            ends = {SCORES: reading.scores.name, BOXES: reading.boxes.name}
            decoded = standardise(
                rebuild(model, graph, outputs=list(ends), replace=ends), family.preprocessing
            )
            image = feeds[source.image.name] * np.float32(255 / family.preprocessing.divisor)
            scores, boxes = runner(decoded)({**feeds, source.image.name: image}).values()
            layout = Layout(reading.name, decoded, grid, grid.count, scores.shape[1], family.preprocessing)
            if scores.min() >= -1e-6 and scores.max() <= 1 + 1e-6:
                if _are_around_their_anchors(boxes, grid):
                    return layout
                doubtful.append(layout)
    # YOLO26's distances may be negative where there is no object. Its head's structure proves the reading.
    for layout in doubtful:
        if len(feeds) == 1 and find_head(layout):
            return layout
    listed = ", ".join(f"{own_name(name)} {shape}" for name, shape in shapes.items())
    raise EdgecalError(
        "Expected a detector with one box and one score per class at every anchor; "
        f"the outputs of {source.name} are {listed}. {mending.EXPORT_ADVICE}"
    )


def _are_around_their_anchors(boxes: np.ndarray, grid: Grid) -> bool:
    centres, strides = grid.anchors()
    reach = np.hstack([centres - boxes[:, :2], boxes[:, 2:] - centres])
    # YOLOX may put a box a cell or two from its anchor. No head reaches several frames away.
    near = (reach > -2 * strides).all(axis=1) & (reach < 4 * max(*grid.input_size, 512)).all(axis=1)
    upright = (boxes[:, 2:] >= boxes[:, :2]).all(axis=1)
    return bool((near & upright).mean() > _LEAST_PLAUSIBLE_SHARE)
