"""Latency, throughput, start-up and memory of an exported model on this machine."""

import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from edgecal.runtime.backends.ort import OrtBackend
from edgecal.runtime.common import defaults
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.reports import Block, Table, with_progress
from edgecal.runtime.detector import Detector, Threshold
from edgecal.runtime.diagnostics.hardware import LOCK_CLOCKS, PowerMeter, clocks_locked, describe_machine
from edgecal.runtime.engine import nvidia
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.spec import CALIBRATION_NODES, ModelSpec
from edgecal.runtime.frames.images import load_picture
from edgecal.runtime.frames.patterns import pattern_frames
from edgecal.runtime.frames.sources import open_source

_DISTINCT_FRAMES = 32
_MADE_UP_FRAMES, _MADE_UP_SIZE = 8, (720, 1280)
_CPU_BACKENDS = ("ort-cpu", "openvino")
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


@dataclass(frozen=True, kw_only=True)
class Timings:
    """What `bench` measured."""

    model: str
    backend: str
    precision: str
    frames: int
    made_up_frames: bool
    latency_ms: dict[str, dict[str, float]]
    """By stage, then by percentile, such as "p50"."""
    frames_per_second: float
    detections_per_frame: float
    start_up_s: float
    peak_memory_mib: float | None
    calibration_ms: float | None
    """Against `baseline` if there is one, or else by a profiler; None if neither could measure it."""
    baseline: str | None
    watts: dict[str, float]
    machine: dict[str, str]
    clocks_locked: bool | None
    """None on machines other than Jetsons."""
    simulated: bool
    """Whether a model for a GPU was timed on a CPU."""

    @property
    def data(self) -> dict[str, Any]:
        return asdict(self)


def bench(
    model: PathLike,
    *,
    images: PathLike | None = None,
    frames: int = defaults.BENCH_FRAMES,
    warmup: int = defaults.BENCH_WARMUP,
    threshold: Threshold = None,
    backend: str | None = None,
    threads: int | None = None,
    baseline: PathLike | None = None,
) -> Timings:
    """Measure an exported model's latency, throughput, start-up and memory.

    Args:
        model: An exported ONNX file or an engine.
        images: A source whose first frames are timed; by default made-up ones are.
        frames: How many frames to time.
        warmup: How many to run first, untimed.
        threshold: As for `Detector`.
        backend: As for `Detector`.
        threads: As for `Detector`.
        baseline: The same export with `no_calibration`, against which calibration's cost is measured.

    Returns:
        The figures, with a description of the machine.

    Raises:
        EdgecalError: If a model cannot run here, or the frames cannot be read.
    """
    if frames < 1 or warmup < 0:
        raise EdgecalError(f"Expected at least one frame and no negative warm-up; got {frames} and {warmup}.")
    with Detector(model, backend=backend, threads=threads) as detector:
        spec, pixels = detector.spec, _frames_to_time(detector.spec, images)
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
        elif detector.backend in _CPU_BACKENDS:
            cost = _profiled_calibration_ms(model, pixels, threshold, threads)
    start_up, memory = _first_result(model, detector.backend, threads, pixels[0].shape)
    machine = describe_machine()
    if detector.backend not in _CPU_BACKENDS and (gpu := nvidia.current_gpu()):
        machine["gpu"] = str(gpu)
    return Timings(
        model=str(model),
        backend=detector.backend,
        precision=spec.precision,
        frames=frames,
        made_up_frames=images is None,
        latency_ms={
            name: {f"p{p}": float(np.percentile(times, p)) * 1e3 for p in _PERCENTILES}
            for name, times in stages.items()
        },
        frames_per_second=throughput,
        detections_per_frame=detections,
        start_up_s=start_up,
        peak_memory_mib=memory,
        calibration_ms=cost,
        baseline=None if baseline is None else str(baseline),
        watts=meter.watts(),
        machine=machine,
        clocks_locked=clocks_locked(),
        simulated=spec.profile.builds_engine and detector.backend in _CPU_BACKENDS,
    )


def _frames_to_time(spec: ModelSpec, images: PathLike | None) -> list[np.ndarray]:
    if images is not None:
        return [load_picture(item.frame).pixels for item in islice(open_source(images), _DISTINCT_FRAMES)]
    size = (spec.frame_size or spec.identity.input_size) if spec.frozen else _MADE_UP_SIZE
    return pattern_frames(*size, _MADE_UP_FRAMES)


def interleaved(calls: Sequence[Callable[[np.ndarray], object]], frames: Sequence[np.ndarray]) -> np.ndarray:
    """Seconds as (calls, frames). The calls take turns on each frame, so that noise hits all alike."""
    times = np.zeros((len(calls), len(frames)))
    for place, frame in enumerate(frames):
        for which in np.roll(np.arange(len(calls)), place).tolist():
            start = time.perf_counter()
            calls[which](frame)
            times[which, place] = time.perf_counter() - start
    return times


def _profiled_calibration_ms(
    model: PathLike, frames: list[np.ndarray], threshold: Threshold, threads: int | None
) -> float | None:
    """Per frame, by ONNX Runtime's profiler, whose own cost is included. None if it saw no such nodes."""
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
    return float(sum(map(np.median, by_node.values()))) / 1e3 if by_node else None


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


def render_timings(timings: Timings) -> Iterator[Block]:
    title = (
        f"{timings.model} on {timings.backend}, {timings.precision}, {timings.frames} frames: latency in ms"
    )
    rows = [[name, *(f"{ms:.2f}" for ms in times.values())] for name, times in timings.latency_ms.items()]
    yield Table(title, ["Stage", *(f"p{p}" for p in _PERCENTILES)], rows)
    cost, memory = "give --baseline to measure it", timings.peak_memory_mib
    if timings.calibration_ms is not None:
        method = "against the baseline" if timings.baseline else "profiled, so an upper bound; see --baseline"
        cost = f"{timings.calibration_ms:.2f} ms ({method})"
    figures = {
        "Throughput, pipelined": f"{timings.frames_per_second:.1f} frames/s",
        "Detections per frame": f"{timings.detections_per_frame:.1f}",
        "Start to first result": f"{timings.start_up_s:.2f} s",
        "Peak memory": f"{memory:.0f} MiB" if memory else "not known on this system",
        "Cost of calibration": cost,
        **{f"Power, {rail}": f"{watts:.1f} W" for rail, watts in timings.watts.items()},
        **timings.machine,
    }
    yield Table("Overall", ["", ""], list(figures.items()))
    if timings.simulated:
        yield "Simulated: this is a TensorRT export run on a CPU, which says nothing of its speed on a GPU."
    if timings.clocks_locked is False:
        yield f"The clocks follow the load, so these times vary and are too long. {LOCK_CLOCKS}"
    if timings.made_up_frames:
        yield "The frames were made up. The work depends on what is in them, so time yours with --images."
