"""Undoing what exporters add to a detector: NMS, masks, keypoints, and attention spelt as convolutions."""

from collections.abc import Mapping

import numpy as np
import onnx

from edgecal.exporters.graph.builder import Builder
from edgecal.exporters.graph.editing import Index, attribute, opset_of, rebuild, simplify
from edgecal.runtime.errors import EdgecalError

EXPORT_ADVICE = (
    "Give edgecal the checkpoint itself, or export it again: in Ultralytics with its default settings "
    "(for YOLO26 too; leave out nms=False), and in the official YOLO-World repository with --without-nms."
)
_NMS_OPERATORS = ("NonMaxSuppression", "EfficientNMS_TRT", "BatchedNMS_TRT", "BatchedNMSDynamic_TRT")
# Ultralytics' tasks whose outputs hold no upright boxes.
_OTHER_TASKS = {
    "obb": "oriented boxes",
    "classify": "one class for the whole image",
    "semantic": "a class for each pixel",
    "depth": "depth",
}


def refuse_other_tasks(metadata: Mapping[str, str], name: str) -> None:
    task = metadata.get("task", "")
    if task in _OTHER_TASKS:
        raise EdgecalError(
            f"{name} predicts {_OTHER_TASKS[task]} (its task is {task}), and edgecal calibrates upright "
            "boxes. Use a detection, segmentation or pose model."
        )
    if metadata.get("end2end") == "True":
        raise EdgecalError(
            f"{name} was exported with the NMS-free head (end2end=True, which nms=False selects), so it "
            "gives only its best boxes, and calibration needs all scores. Export it without nms=False: "
            "YOLO26's default export works. Where this head is the default, pass end2end=False."
        )


def cut_before_nms(model: onnx.ModelProto) -> onnx.ModelProto:
    """End the graph before any NMS, whose score floor would discard what calibration needs."""
    index = Index(model)
    suppressors = [node for node in index.nodes if node.op_type in _NMS_OPERATORS]
    if not suppressors:
        return model
    nms = suppressors[0]
    head = index.ancestors(nms.input[:2], stop=lambda node: node.op_type == "Conv")
    joins = [
        n for n in head if n.op_type == "Concat" and n.input[1:] and index.made_by(n.input[1], "Sigmoid")
    ]
    if len(joins) == 1:
        # Ultralytics joins the boxes, the scores, and then any masks or keypoints.
        graph = Builder("edgecal/before_nms", opset_of(model))
        table = graph.concat([graph.value(x) for x in joins[0].input[:2]], attribute(joins[0], "axis"))
        return rebuild(model, graph, outputs=[table.name])
    boxes, scores = (
        node.input[0] if (node := index.made_by(name, step)) else name
        for name, step in zip(nms.input, ("Unsqueeze", "Transpose"), strict=False)
    )
    if nms.op_type in ("NonMaxSuppression", "EfficientNMS_TRT"):
        # Only the batched plugins want an axis of classes in their boxes.
        boxes = nms.input[0]
    if len(suppressors) == 1 and index.made_by(scores, "Sigmoid"):
        return rebuild(model, outputs=[scores, boxes])
    raise EdgecalError(
        f"The model has NMS inside, at a place where it cannot be cut off safely. {EXPORT_ADVICE}"
    )


def boxes_alone(model: onnx.ModelProto, pose_classes: int | None) -> onnx.ModelProto:
    """A segmentation or pose model without the rows and outputs that follow each box's class scores."""
    index, graph = Index(model), Builder("edgecal/boxes_alone", opset_of(model))
    table, *others = sorted(index.outputs, key=lambda name: len(index.shape(name)))
    ranks = [len(index.shape(name)) for name in (table, *others)]
    if ranks == [3, 4]:
        # The second output holds the prototypes of masks, and each box has a coefficient for each.
        rows = index.shape(table)[1] - index.shape(others[0])[1]
    elif ranks == [3] and pose_classes:
        rows = 4 + pose_classes
    else:
        return model
    if not 4 < rows < index.shape(table)[1]:
        return model
    join = index.made_by(table, "Concat")
    if join and sum(sum(index.shape(part)[1:2]) for part in join.input[:-1]) == rows:
        # Cut before the join, their whole branch goes, and the head can be folded.
        kept = graph.concat([graph.value(part) for part in join.input[:-1]], axis=1)
    else:
        kept = graph.value(table).slice(0, rows, axis=1)
    return rebuild(model, graph, outputs=[kept.name])


def attention_as_product(model: onnx.ModelProto) -> onnx.ModelProto:
    """A reparameterised YOLO-World has one convolution per attention head; make those the usual product."""
    index, graph, replace = Index(model), Builder("edgecal/product", opset_of(model)), {}
    for maximum in (node for node in index.nodes if node.op_type == "ReduceMax"):
        by_head = index.made_by(maximum.input[0], "Reshape")
        join = index.made_by(by_head.input[0], "Concat") if by_head else None
        if join is None or attribute(join, "axis") != 1:
            continue
        convolutions = [found for part in join.input if (found := index.plain_conv(part))]
        split = index.made_by(convolutions[0][0].input[0], "Split") if convolutions else None
        if split is None or list(split.output) != [node.input[0] for node, _, _ in convolutions]:
            continue
        heads, (prompts, depth, *_) = len(join.input), convolutions[0][1].shape
        _, channels, *cells = index.shape(split.input[0])
        is_plain = all(x.shape == (prompts, depth, 1, 1) and not bias.any() for _, x, bias in convolutions)
        axes = attribute(maximum, "axes") or [index.constant(x).item() for x in maximum.input[1:]]
        over_prompts = axes in ([2], [-3]) and index.shape(maximum.input[0]) == (1, heads, prompts, *cells)
        if is_plain and over_prompts and channels == heads * depth:
            guide = np.stack([kernel[:, :, 0, 0].T for _, kernel, _ in convolutions])
            pixels = graph.value(split.input[0]).reshape(0, heads, depth, -1).transpose(0, 1, 3, 2)
            replace[maximum.output[0]] = (
                (pixels @ guide).max(-1).reshape(*index.shape(maximum.output[0])).name
            )
    return simplify(rebuild(model, graph, replace=replace)) if replace else model
