"""Putting a graph together: the rewritten body at its precision, then the tail."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx
from msgspec.structs import replace

from edgecal.exporters.graph.builder import Builder, Value
from edgecal.exporters.graph.editing import Index, opset_of, rebuild
from edgecal.exporters.options import GraphOptions
from edgecal.exporters.precision.network import Trial, at_precision
from edgecal.exporters.prompts.live_head import LiveLevel, live_levels
from edgecal.exporters.rewrites.network import rewrite_network
from edgecal.exporters.sources.head import Level
from edgecal.exporters.sources.layouts import BOXES, CLASS_LOGITS, SCORES, Grid
from edgecal.exporters.sources.source import Source
from edgecal.exporters.tail.candidates import Candidates, Limits, ScoreTable
from edgecal.exporters.tail.context import FEATURES
from edgecal.exporters.tail.cpu_candidates import sparse_candidates, table_candidates
from edgecal.exporters.tail.fixed_candidates import fixed_candidates
from edgecal.exporters.tail.layers import ClassProduct, dense_outputs, dense_table, head_inputs
from edgecal.exporters.tail.outputs import add_tail
from edgecal.runtime.common import defaults
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import Identity, is_padding
from edgecal.runtime.formats.spec import EMPTY, SLOTS_IN_USE, TAIL_NODES, TEXT, LivePrompts, ModelSpec
from edgecal.runtime.formats.targets import DEFAULT_PRECISION
from edgecal.runtime.inference.inputs import vocabulary_inputs


@dataclass(frozen=True)
class Exported:
    model: onnx.ModelProto
    spec: ModelSpec
    encoder: Callable[[], bytes] | None = None
    """Makes the text encoder's file, for a model with live prompts."""


@dataclass(frozen=True)
class _Head:
    """A YOLO head, which the tail runs in a leaner form."""

    levels: list[Level]
    grid: Grid
    live: list[LiveLevel] | None


def assemble(
    source: Source,
    levels: list[Level] | None,
    identity: Identity,
    options: GraphOptions,
    range_frames: Sequence[np.ndarray] = (),
    winograd: bool = True,
) -> Exported:
    """`range_frames` are the letterboxed images from which INT8 takes its ranges.

    Without `winograd`, convolutions stay direct.
    """
    profile, prompts = options.profile, _live_prompts(source, options.max_prompts)
    head = _usable_head(source, levels, identity, live=prompts is not None)
    state = (
        "left as it is" if head is None else "folded" if head.levels[0].folded else "linear, no fold needed"
    )
    spec = ModelSpec(
        identity=identity,
        target=profile.name,
        precision=options.precision or DEFAULT_PRECISION,
        head=f"{source.layout.name}, {state}",
        context=FEATURES,
        calibrates=not options.no_calibration,
        prompts=prompts,
    )
    body, int8_ranges = _body(source, head, spec, range_frames, options.int8_tolerance, winograd)
    graph = Builder(TAIL_NODES, opset_of(body))
    limits = Limits.declare(graph, identity.budget)
    found = (
        _from_scores(graph, source, spec, limits) if head is None else _from_head(body, head, spec, limits)
    )
    rounds = options.nms_rounds or defaults.NMS_ROUNDS
    add_tail(found, limits, spec.class_slots, profile, rounds, spec.calibrates)
    return Exported(
        rebuild(body, graph, outputs=graph.outputs),
        replace(spec, identity=replace(identity, int8_ranges=int8_ranges)),
        source.text.encoder if prompts and source.text else None,
    )


def resize_refusal(source: Source) -> EdgecalError:
    height, width = source.identity.input_size
    return EdgecalError(
        f"This graph has its input size of {height}x{width} built in. "
        "Export the source again at the size you want, or with dynamic shapes."
    )


def _live_prompts(source: Source, max_prompts: int | None) -> LivePrompts | None:
    if max_prompts is None or source.text is None:
        return None
    given = sum(not is_padding(prompt) for prompt in source.identity.vocabulary)
    if given > max_prompts:
        raise EdgecalError(f"--max-prompts is {max_prompts}, but {given} classes were given. Raise it.")
    return LivePrompts(
        max_prompts=max_prompts,
        embeddings=source.text.embeddings.astype("<f4").tobytes(),
        encoder=source.text.encoder_hash,
        interact=source.text.prompts_interact,
    )


def _usable_head(source: Source, levels: list[Level] | None, identity: Identity, live: bool) -> _Head | None:
    if levels is None or source.layout.grid is None:
        return None
    head = _Head(levels, Grid(identity.input_size, source.layout.grid.strides), None)
    if not live:
        return head
    maps = live_levels(source, levels)
    return None if maps is None else _Head(levels, head.grid, maps)


def _body(
    source: Source,
    head: _Head | None,
    spec: ModelSpec,
    range_frames: Sequence[np.ndarray],
    int8_tolerance: float | None,
    winograd: bool,
) -> tuple[onnx.ModelProto, str | None]:
    """The network up to where the tail takes over, and the hash of any INT8 ranges."""
    model, feeds = source.layout.model, {}
    if spec.prompts and source.text:
        model, feeds = source.text.graph(spec.class_slots), {TEXT: vocabulary_inputs(spec)[TEXT]}
    if head is None:
        ends = outputs = [SCORES, BOXES, CLASS_LOGITS] if source.layout.has_logits else [SCORES, BOXES]
    else:
        ends = outputs = head_inputs(head.levels, sparse=not spec.profile.fixed_shapes)
        if spec.precision == "int8":
            # INT8 is judged by its effect on every score and box, which takes the whole head.
            outputs = list(dict.fromkeys(ends + head_inputs(head.levels, sparse=False)))
    try:
        body = rewrite_network(
            rebuild(model, outputs=outputs), spec.identity, spec.profile, spec.precision, winograd
        )
    except Exception as error:  # ONNX Runtime's errors share no other base class.
        if spec.identity.input_size == source.identity.input_size:
            raise
        raise resize_refusal(source) from error
    trial = Trial(ends, partial(_with_scores, head=head), range_frames, feeds, int8_tolerance)
    network = at_precision(body, spec.precision, spec.profile, trial)
    return network.model, network.int8_ranges


def _with_scores(body: onnx.ModelProto, head: _Head | None) -> onnx.ModelProto:
    """The body with SCORES and BOXES as its outputs."""
    if head is None:
        return body
    graph = Builder("edgecal/judge", opset_of(body))
    logits, boxes = dense_outputs(graph, head.levels, head.grid)
    ends = {SCORES: logits.op("Sigmoid").name, BOXES: boxes.name}
    return rebuild(body, graph, outputs=list(ends), replace=ends)


def _from_scores(graph: Builder, source: Source, spec: ModelSpec, limits: Limits) -> Candidates:
    layout = source.layout
    scores = graph.value(CLASS_LOGITS if layout.has_logits else SCORES)
    if spec.prompts:
        scores = _slots_in_use(graph, spec).where(scores, EMPTY)
    table = ScoreTable(scores, layout.anchors, spec.class_slots, graph.value(BOXES).take, layout.has_logits)
    return (
        fixed_candidates(table, limits.budget)
        if spec.profile.fixed_shapes
        else table_candidates(table, limits)
    )


def _from_head(body: onnx.ModelProto, head: _Head, spec: ModelSpec, limits: Limits) -> Candidates:
    graph = limits.reach.graph
    if head.live is None:
        products = [ClassProduct.of(level) for level in head.levels]
    else:
        in_use = _slots_in_use(graph, spec)
        if TEXT not in {info.name for info in body.graph.input}:
            graph.input(TEXT, (spec.class_slots, len(head.live[0].matrix)))
        products = [level.product(graph.value(TEXT), in_use, spec.class_slots) for level in head.live]
    if not spec.profile.fixed_shapes:
        return sparse_candidates(graph, head.levels, products, head.grid, limits)
    halves = None
    if spec.precision != "fp32":
        index = Index(body)
        halves = {name: _in_half(graph, index, name, spec) for name in head_inputs(head.levels, sparse=False)}
    return fixed_candidates(dense_table(graph, head.levels, products, head.grid, halves), limits.budget)


def _slots_in_use(graph: Builder, spec: ModelSpec) -> Value:
    return graph.input(SLOTS_IN_USE, (spec.class_slots,)) > 0.5


def _in_half(graph: Builder, body: Index, name: str, spec: ModelSpec) -> Value:
    """An output of the body in FP16: from before its cast, where the body is in FP16 itself."""
    while alias := body.made_by(name, "Identity"):
        name = alias.input[0]
    cast = body.made_by(name, "Cast") if spec.precision == "fp16" else None
    return graph.value(cast.input[0]) if cast else graph.value(name).cast(np.float16)
