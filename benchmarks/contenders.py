"""One process per contender, so that no thread pool or import of one slows another. They run in turn."""

import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

THREADS = os.cpu_count()
FRAMES_PER_TURN = 10
# Idle workers spin for a while, which must not count against the next contender.
SETTLING_SECONDS = 0.15

Detect = Callable[[np.ndarray, float], np.ndarray]
"""From a frame and a threshold to rows of box, score and class."""


@dataclass(frozen=True)
class Edgecal:
    name: str
    model: Path

    def open(self) -> Detect:
        from edgecal.runtime import Detector

        detector = Detector(self.model)

        def detect(frame: np.ndarray, threshold: float) -> np.ndarray:
            found = detector(frame, threshold)
            return np.column_stack([found.xyxy, found.confidence, found.class_id])

        return detect


@dataclass(frozen=True)
class Ultralytics:
    name: str
    model: Path
    size: int = 640
    pin_fp32: bool = False
    """Left alone, OpenVINO runs an FP32 model in bfloat16 on a CPU that has it."""

    def open(self) -> Detect:
        import torch
        from ultralytics import YOLO

        if self.pin_fp32:
            _pin_openvino_to_fp32()
        model = YOLO(self.model, task="detect")

        def predict(frame: np.ndarray, threshold: float) -> np.ndarray:
            # Ultralytics leaves a core idle on PyTorch; here it gets as many as everyone else.
            if self.model.suffix == ".pt" and torch.get_num_threads() != THREADS:
                torch.set_num_threads(THREADS)
            [found] = model.predict(frame, conf=threshold, imgsz=self.size, rect=False, verbose=False)
            return found.boxes.data.cpu().numpy()

        return predict


@dataclass(frozen=True)
class Transformers:
    """OWL-ViT with its prompts encoded ahead, and the library's own pre- and post-processing."""

    name: str
    model: str
    prompts: Sequence[str]

    def open(self) -> Detect:
        from types import SimpleNamespace

        import torch
        from transformers import OwlViTForObjectDetection, OwlViTProcessor

        torch.set_num_threads(THREADS)
        torch.set_grad_enabled(False)
        model = OwlViTForObjectDetection.from_pretrained(self.model).eval()
        processor = OwlViTProcessor.from_pretrained(self.model)
        words = model.owlvit.text_model(**processor(text=list(self.prompts), return_tensors="pt"))
        queries = model.owlvit.text_projection(words.pooler_output)[None]

        def predict(frame: np.ndarray, threshold: float) -> np.ndarray:
            pixels = processor(images=cv2.cvtColor(frame, cv2.COLOR_BGR2RGB), return_tensors="pt")
            grid = model.image_embedder(pixels["pixel_values"])[0]
            rows = grid.flatten(1, 2)
            outputs = SimpleNamespace(
                logits=model.class_predictor(rows, queries)[0], pred_boxes=model.box_predictor(rows, grid)
            )
            [found] = processor.post_process_grounded_object_detection(outputs, threshold, [frame.shape[:2]])
            return np.column_stack([found["boxes"], found["scores"], found["labels"]])

        return predict


Contender = Edgecal | Ultralytics | Transformers


def openvino_default_precision() -> str:
    """What OpenVINO computes a float model in on this CPU: f32, bf16 or f16."""
    import openvino

    return openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()


def _pin_openvino_to_fp32() -> None:
    """Ultralytics has no setting for it."""
    import openvino

    compile_model = openvino.Core.compile_model

    def in_fp32(core, model, device_name=None, config=None):
        return compile_model(core, model, device_name, {**(config or {}), "INFERENCE_PRECISION_HINT": "f32"})

    openvino.Core.compile_model = in_fp32


def _work(contender: Contender, pipe) -> None:
    detect = contender.open()
    while job := pipe.recv():
        paths, threshold = job
        frames, results = [cv2.imread(str(path)) for path in paths], []
        # The others have had the caches meanwhile.
        detect(frames[0], threshold)
        for frame in frames:
            start = time.perf_counter()
            rows = detect(frame, threshold)
            results.append((time.perf_counter() - start, rows))
        time.sleep(SETTLING_SECONDS)
        pipe.send(results)


class Timing(NamedTuple):
    milliseconds: float
    """The median."""
    boxes: float
    """The mean per frame."""


class Race:
    def __init__(self, contenders: Sequence[Contender]) -> None:
        self.pipes, context = {}, multiprocessing.get_context("spawn")
        for contender in contenders:
            self.pipes[contender.name], theirs = context.Pipe()
            context.Process(target=_work, args=(contender, theirs), daemon=True).start()
            theirs.close()

    def run(self, name: str, images: Sequence[Path], threshold: float) -> list[tuple[float, np.ndarray]]:
        self.pipes[name].send((images, threshold))
        return self.pipes[name].recv()

    def time(self, images: Sequence[Path], threshold: float) -> dict[str, Timing]:
        results = {name: [] for name in self.pipes}
        # Nobody is timed until everyone has loaded.
        for name in self.pipes:
            self.run(name, images[:1], threshold)
        for first in range(0, len(images), FRAMES_PER_TURN):
            for name, own in results.items():
                own += self.run(name, images[first : first + FRAMES_PER_TURN], threshold)
        return {
            name: Timing(1e3 * np.median([seconds for seconds, _ in own]), np.mean([len(x) for _, x in own]))
            for name, own in results.items()
        }

    def __enter__(self) -> "Race":
        return self

    def __exit__(self, *_: object) -> None:
        for pipe in self.pipes.values():
            pipe.send(None)
