"""One process per contender, so that no thread pool or import of one slows another. They run in turn."""

import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

THREADS = os.cpu_count()
FRAMES_PER_TURN, WARM_UP = 10, 2


@dataclass(frozen=True)
class Contender:
    name: str
    model: Path
    ours: bool
    size: int = 640

    def open(self) -> Callable[[np.ndarray, float], np.ndarray]:
        """A function from a frame and a threshold to rows of box, score and class."""
        if self.ours:
            from edgecal.runtime import Detector

            detector = Detector(self.model)

            def detect(frame: np.ndarray, threshold: float) -> np.ndarray:
                found = detector(frame, threshold)
                return np.column_stack([found.xyxy, found.confidence, found.class_id])

            return detect
        import torch
        from ultralytics import YOLO

        model = YOLO(self.model, task="detect")

        def predict(frame: np.ndarray, threshold: float) -> np.ndarray:
            # Ultralytics leaves a core idle on PyTorch; here it gets as many as everyone else.
            if self.model.suffix == ".pt" and torch.get_num_threads() != THREADS:
                torch.set_num_threads(THREADS)
            return (
                model.predict(frame, conf=threshold, imgsz=self.size, rect=False, verbose=False)[0]
                .boxes.data.cpu()
                .numpy()
            )

        return predict


def _work(contender: Contender, pipe) -> None:
    detect = contender.open()
    while job := pipe.recv():
        frames, threshold = [cv2.imread(str(path)) for path in job[0]], job[1]
        for frame in frames[:WARM_UP]:
            detect(frame, threshold)
        results = []
        for frame in frames:
            start = time.perf_counter()
            rows = detect(frame, threshold)
            results.append((time.perf_counter() - start, rows))
        # Idle workers spin for a while, which must not count against the next contender.
        time.sleep(0.15)
        pipe.send(results)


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

    def time(self, images: Sequence[Path], threshold: float) -> dict[str, tuple[float, float]]:
        """Each contender's median milliseconds and mean detections per frame."""
        results = {name: [] for name in self.pipes}
        for name in self.pipes:
            self.run(name, images[:1], threshold)
        for first in range(0, len(images), FRAMES_PER_TURN):
            for name, own in results.items():
                own += self.run(name, images[first : first + FRAMES_PER_TURN], threshold)
        return {
            name: (1e3 * np.median([seconds for seconds, _ in own]), np.mean([len(rows) for _, rows in own]))
            for name, own in results.items()
        }

    def __enter__(self) -> "Race":
        return self

    def __exit__(self, *_: object) -> None:
        for pipe in self.pipes.values():
            pipe.send(None)
