"""Putting a graph together: the rewritten body at its precision, then the tail in FP32."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
import onnx

from edgecal.exporters.graph.builder import Builder
from edgecal.exporters.graph.editing import opset_of, rebuild, simplify
from edgecal.exporters.options import GraphOptions
from edgecal.exporters.precision.fp16 import to_fp16
from edgecal.exporters.precision.int8 import to_int8
from edgecal.exporters.rewrites.attention import rewrite_attention
from edgecal.exporters.rewrites.body import convolve_before_joining, split_convolutions, take_camera_frames
from edgecal.exporters.sources.head import Level
from edgecal.exporters.sources.layouts import BOXES, SCORES, Grid, from_distances
from edgecal.exporters.sources.source import Source
from edgecal.exporters.tail import candidates
from edgecal.exporters.tail.context import FEATURES
from edgecal.exporters.tail.outputs import add_tail
from edgecal.exporters.tail.sparse_head import from_sparse_head
from edgecal.runtime.common import defaults
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import Identity
from edgecal.runtime.formats.spec import TAIL_NODES, ModelSpec
from edgecal.runtime.formats.targets import DEFAULT_PRECISION


@dataclass(frozen=True)
class Exported:
    model: onnx.ModelProto
    spec: ModelSpec


def assemble(
    source: Source,
    head: list[Level] | None,
    identity: Identity,
    options: GraphOptions,
    range_frames: Sequence[np.ndarray] = (),
) -> Exported:
    """`range_frames` are the letterboxed images from which INT8 takes its ranges."""
    profile, precision = options.profile, options.precision or DEFAULT_PRECISION
    for_cpu = not profile.fixed_shapes
    ends = candidates.head_inputs(head, sparse=for_cpu) if head else [SCORES, BOXES]
    # INT8 is judged by its effect on every score and box, which takes the whole head.
    judged = candidates.head_inputs(head, sparse=False) if head and precision == "int8" else []
    body = rebuild(source.layout.model, outputs=list(dict.fromkeys(ends + judged)))
    body = rewrite_attention(body, identity.input_size, for_cpu)
    if for_cpu:
        body = split_convolutions(body)
    # This slows OpenVINO down, and in INT8 each partial sum would be rounded.
    if profile.convolves_before_joining and precision != "int8":
        body = convolve_before_joining(body)
    # In FP16, weights divided by 255 would lose their digits.
    body = take_camera_frames(body, identity, for_cpu, fold=precision != "fp16")
    try:
        body = simplify(body)
    except Exception as error:  # ONNX Runtime's errors share no other base class.
        if identity.input_size == source.identity.input_size:
            raise
        raise resize_refusal(source) from error
    grid = Grid(identity.input_size, source.layout.grid.strides)
    if precision == "fp16":
        body = to_fp16(body)
    elif precision == "int8":
        body, ranges = to_int8(body, ends, _with_scores(body, head, grid), range_frames, profile)
        identity = msgspec.structs.replace(identity, int8_ranges=ranges)

    graph = Builder(TAIL_NODES, opset_of(body))
    if head is None:
        found = candidates.from_outputs(graph, grid, source.layout.classes, identity.budget)
    else:
        choose = from_sparse_head if for_cpu else candidates.from_dense_head
        found = choose(graph, head, grid, identity.budget)
    add_tail(
        graph, found, identity, profile, options.nms_rounds or defaults.NMS_ROUNDS, not options.no_calibration
    )
    state = "left as it is" if head is None else "folded" if head[0].folded else "linear, no fold needed"
    spec = ModelSpec(
        identity=identity,
        target=profile.name,
        precision=precision,
        head=f"{source.layout.name}, {state}",
        context=FEATURES,
        calibrates=not options.no_calibration,
    )
    return Exported(rebuild(body, graph, outputs=graph.outputs), spec)


def _with_scores(body: onnx.ModelProto, head: list[Level] | None, grid: Grid) -> onnx.ModelProto:
    """The body with SCORES and BOXES as its outputs."""
    if head is None:
        return body
    graph = Builder("edgecal/judge", opset_of(body))
    logits, sides = candidates.dense_outputs(graph, head)
    boxes = from_distances(candidates.expected_distances(sides, head[0].box), *grid.anchors())
    ends = {SCORES: logits.op("Sigmoid").name, BOXES: boxes.name}
    return rebuild(body, graph, outputs=list(ends), replace=ends)


def resize_refusal(source: Source) -> EdgecalError:
    height, width = source.identity.input_size
    return EdgecalError(
        f"This graph has its input size of {height}x{width} built in. "
        "Export the source again at the size you want, or with dynamic shapes."
    )
