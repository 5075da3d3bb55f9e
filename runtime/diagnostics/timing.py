"""Latency, throughput, start-up and memory of an exported model on this machine."""

import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from edgecal.runtime.backends.ort import OrtBackend
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.reports import Report, Table, with_progress
from edgecal.runtime.detector import Detector, Threshold
from edgecal.runtime.diagnostics.hardware import PowerMeter, describe_machine
from edgecal.runtime.engine import nvidia
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.spec import CALIBRATION_NODES
from edgecal.runtime.frames.images import load_picture
from edgecal.runtime.frames.patterns import pattern_frames
from edgecal.runtime.frames.sources import open_source

_DISTINCT_FRAMES = 32
_PERCENTILES = (50, 90, 99)
_FIRST_RESULT = """
import json, sys, time, numpy
from edgecal.runtime import Detector
model, backend, threads, shape = json.loads(sys.argv[1])
Detector(model, backend=backend, threads=threads)(numpy.zeros(shape, numpy.uint8))
done = time.time()
from edgecal.runtime.diagnostics.hardware import peak_memory_mib
print(json.dumps([done, peak_memory_mib()]))
"""


def bench(
    model: PathLike,
    *,
    images: PathLike | None = None,
    frames: int = 200,
    warmup: int = 20,
    threshold: Threshold = None,
    backend: str | None = None,
    threads: int | None = None,
    baseline: PathLike | None = None,
) -> Report:
    """Time `model` on `images`, or on made-up frames. `baseline` is the same export with --no-calibration."""
    if frames < 1 or warmup < 0:
        raise EdgecalError(f"Expected at least one frame and no negative warm-up; got {frames} and {warmup}.")
    with Detector(model, backend=backend, threads=threads) as detector:
        spec = detector.spec
        if images is None:
            size = (spec.frame_size or spec.identity.input_size) if spec.frozen else (720, 1280)
            pixels = pattern_frames(*size, 8)
        else:
            pixels = [
                load_picture(item.frame).pixels for item in islice(open_source(images), _DISTINCT_FRAMES)
            ]
        for frame in islice(cycle(pixels), warmup):
            detector(frame, threshold)
        with PowerMeter() as meter:
            stages, detections = _stages(detector, list(islice(cycle(pixels), frames)), threshold)
        start = time.perf_counter()
        for _ in detector.stream(islice(cycle(pixels), frames), threshold):
            pass
        throughput = frames / (time.perf_counter() - start)
        cost = None
        if baseline is not None:
            with Detector(baseline, backend=backend, threads=threads) as plain:
                calls = [lambda x: detector(x, threshold), lambda x: plain(x, threshold)]
                both = interleaved(calls, list(islice(cycle(pixels), warmup + frames)))[:, warmup:]
            cost = float(np.median(both[0] - both[1])) * 1e3
        elif detector.backend in ("ort-cpu", "openvino"):
            cost = _profiled_calibration(model, pixels, threshold, threads) * 1e3
    start_up, memory = _first_result(model, detector.backend, threads, pixels[0].shape)
    latency = {
        name: {f"p{p}": float(np.percentile(times, p)) * 1e3 for p in _PERCENTILES}
        for name, times in stages.items()
    }
    machine = describe_machine() | (
        {"gpu": nvidia.current_gpu() or ""} if detector.backend[-3:] != "cpu" else {}
    )
    data: dict[str, Any] = {"model": str(model), "backend": detector.backend, "precision": spec.precision}
    data |= {
        "frames": frames,
        "made_up_frames": images is None,
        "latency_ms": latency,
        "frames_per_second": throughput,
    }
    data |= {"detections_per_frame": detections, "start_up_s": start_up, "peak_memory_mib": memory}
    data |= {
        "calibration_ms": cost,
        "baseline": baseline and str(baseline),
        "watts": meter.watts(),
        "machine": {k: v for k, v in machine.items() if v},
    }
    data["simulated"] = spec.profile.builds_engine and detector.backend == "ort-cpu"
    return Report(data, list(_blocks(data)))


def interleaved(calls: Sequence[Callable[[np.ndarray], object]], frames: Sequence[np.ndarray]) -> np.ndarray:
    """Seconds as (calls, frames). The calls take turns on each frame, so that noise hits all alike."""
    times = np.zeros((len(calls), len(frames)))
    for place, frame in enumerate(frames):
        for which in np.roll(np.arange(len(calls)), place).tolist():
            start = time.perf_counter()
            calls[which](frame)
            times[which, place] = time.perf_counter() - start
    return times


def _profiled_calibration(
    model: PathLike, frames: list[np.ndarray], threshold: Threshold, threads: int | None
) -> float:
    """Seconds per frame in the calibration nodes, by ONNX Runtime's profiler, whose own cost is included."""
    with tempfile.TemporaryDirectory() as folder:
        backend = OrtBackend(model, threads=threads, profile=Path(folder, "profile"))
        with Detector(backend, monitor=False) as detector:
            for frame in frames:
                detector(frame, threshold)
        events = json.loads(next(Path(folder).iterdir()).read_text())
    by_node = defaultdict(list)
    for event in events:
        if event["name"].startswith(CALIBRATION_NODES) and event["name"].endswith("kernel_time"):
            by_node[event["name"]].append(event["dur"])
    return float(sum(map(np.median, by_node.values()))) / 1e6


def _stages(
    detector: Detector, frames: list[np.ndarray], threshold: Threshold
) -> tuple[dict[str, np.ndarray], float]:
    rows, found = [], 0
    for frame in with_progress(frames, "Timing", len(frames)):
        start = time.perf_counter()
        ready = detector.prepare(frame)
        prepared = time.perf_counter()
        found += len(detector(ready, threshold))
        end, graph = time.perf_counter(), detector.graph_seconds
        rows.append((prepared - start, graph, end - prepared - graph, end - start))
    names = ("letterbox", "graph", "results and monitoring", "end to end")
    return dict(zip(names, np.array(rows).T, strict=True)), found / len(frames)


def _first_result(
    model: PathLike, backend: str, threads: int | None, shape: tuple[int, ...]
) -> tuple[float, float]:
    """Seconds from starting a new Python process to its first result, and its peak memory."""
    start = time.time()
    arguments = json.dumps([str(model), backend, threads, shape])
    child = subprocess.run(
        [sys.executable, "-c", _FIRST_RESULT, arguments], capture_output=True, text=True, check=False
    )
    if child.returncode:
        raise EdgecalError(f"Timing the start-up failed: {child.stderr.strip()[-300:]}")
    done, memory = json.loads(child.stdout.splitlines()[-1])
    return done - start, memory


def _blocks(data: dict[str, Any]) -> Iterator[Table | str]:
    title = (
        f"{data['model']} on {data['backend']}, {data['precision']}, {data['frames']} frames: latency in ms"
    )
    rows = [
        [name, *(f"{value:.2f}" for value in times.values())] for name, times in data["latency_ms"].items()
    ]
    yield Table(title, ["Stage", *(f"p{p}" for p in _PERCENTILES)], rows)
    cost, memory = data["calibration_ms"], data["peak_memory_mib"]
    method = "against the baseline" if data["baseline"] else "profiled, so an upper bound; see --baseline"
    figures = {
        "Throughput, pipelined": f"{data['frames_per_second']:.1f} frames/s",
        "Detections per frame": f"{data['detections_per_frame']:.1f}",
        "Start to first result": f"{data['start_up_s']:.2f} s",
        "Peak memory": f"{memory:.0f} MiB" if memory else "not known on this system",
        "Cost of calibration": "give --baseline to measure it"
        if cost is None
        else f"{cost:.2f} ms ({method})",
        **{f"Power, {rail}": f"{watts:.1f} W" for rail, watts in data["watts"].items()},
        **data["machine"],
    }
    yield Table("Overall", ["", ""], list(figures.items()))
    if data["simulated"]:
        yield "Simulated: this is a TensorRT export run on a CPU, which says nothing of its speed on a GPU."
    if data["made_up_frames"]:
        yield (
            "The frames were made up. Time your own with --images, since the work depends on what is in them."
        )
