"""Train the demo's detector: `python -m edgecal.sdk.demo.train detector.onnx`. Needs PyTorch and onnx."""

import sys

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional

from edgecal.runtime.formats.identity import Identity
from edgecal.runtime.frames.letterbox import as_float_input, letterbox
from edgecal.sdk.demo.network import BOX_BINS, INPUT_SIZE, DemoDetector
from edgecal.sdk.demo.scenes import CLASS_NAMES, make_scene

STEPS = 3000
BATCH = 16
# Far from the seeds that the demo and the tests draw.
FIRST_SEED = 1_000_000
MOST_OBJECTS = 10
ANCHORS_PER_OBJECT = 8


def make_batch(step: int) -> tuple[Tensor, Tensor, Tensor]:
    """Fresh scenes: images, boxes (batch, objects, 4) padded with empty ones, and classes."""
    identity = Identity("", CLASS_NAMES, (INPUT_SIZE, INPUT_SIZE))
    images = []
    boxes, classes = np.zeros((BATCH, MOST_OBJECTS, 4), np.float32), np.zeros((BATCH, MOST_OBJECTS), np.int64)
    for row in range(BATCH):
        scene = make_scene(FIRST_SEED + step * BATCH + row)
        ready = letterbox(scene.pixels, identity)
        at = ready.placement
        images.append(as_float_input(ready.image, identity))
        boxes[row, : len(scene.xyxy)] = scene.xyxy * at.width / at.frame_width + [at.left, at.top] * 2
        classes[row, : len(scene.xyxy)] = scene.class_id
    return torch.from_numpy(np.concatenate(images)), torch.from_numpy(boxes), torch.from_numpy(classes)


def iou(first: Tensor, second: Tensor) -> Tensor:
    low, high = torch.maximum(first[..., :2], second[..., :2]), torch.minimum(first[..., 2:], second[..., 2:])
    shared = (high - low).clamp(min=0).prod(-1)
    areas = (first[..., 2:] - first[..., :2]).prod(-1) + (second[..., 2:] - second[..., :2]).prod(-1)
    return shared / (areas - shared + 1e-9)


def loss_of(model: DemoDetector, images: Tensor, boxes: Tensor, classes: Tensor) -> Tensor:
    """Each object trains the anchors inside it that fit it best; their class target is their IoU."""
    sides, xyxy, logits = model.raw(images)
    xyxy, centres = xyxy.transpose(1, 2), model.centres.T
    with torch.no_grad():
        reach = torch.cat([centres - boxes[:, :, None, :2], boxes[:, :, None, 2:] - centres], -1)
        scores = logits.gather(1, classes[..., None].expand(-1, -1, logits.shape[2])).sigmoid()
        fitness = (iou(boxes[:, :, None], xyxy[:, None]) ** 4 * scores.sqrt() + 1e-20) * (reach.amin(-1) > 0)
        chosen = fitness * (fitness >= fitness.topk(ANCHORS_PER_OBJECT).values[..., -1:])
        best, owner = chosen.max(1)
        image, anchor = torch.nonzero(best > 0, as_tuple=True)
        owner = owner[image, anchor]
    overlap = iou(xyxy[image, anchor], boxes[image, owner])
    targets = torch.zeros_like(logits)
    targets[image, classes[image, owner], anchor] = overlap.detach()
    class_loss = functional.binary_cross_entropy_with_logits(logits, targets, reduction="sum") / len(overlap)
    wanted = (reach[image, owner, anchor] / model.strides[anchor, None]).clamp(max=BOX_BINS - 1)
    two_nearest_bins = (1 - (wanted[..., None] - torch.arange(BOX_BINS)).abs()).clamp(min=0)
    side_loss = -(sides[image, :, :, anchor].log_softmax(-1) * two_nearest_bins).sum(-1).mean()
    return class_loss + 3 * (1 - overlap).mean() + 0.7 * side_loss


def train(output: str) -> None:
    torch.manual_seed(0)
    model = DemoDetector(len(CLASS_NAMES))
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 6e-3, total_steps=STEPS, pct_start=0.1)
    for step in range(STEPS):
        loss = loss_of(model, *make_batch(step))
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10)
        optimiser.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}", file=sys.stderr)
    save(model.eval(), output)


def save(model: DemoDetector, output: str) -> None:
    example = (torch.zeros(1, 3, INPUT_SIZE, INPUT_SIZE),)
    torch.onnx.export(
        model,
        example,
        output,
        input_names=["images"],
        output_names=["output0"],
        opset_version=17,
        dynamo=False,
    )
    exported = onnx.load(output)
    onnx.helper.set_model_props(exported, {"names": str(dict(enumerate(CLASS_NAMES)))})
    onnx.save(exported, output)


if __name__ == "__main__":
    train(sys.argv[1])
