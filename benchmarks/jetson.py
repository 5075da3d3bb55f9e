"""On a board: edgecal's engines beside trtexec's own timing and, if it is installed, Ultralytics' engine.

It needs only the device's install. Export the models on a desktop, and copy their reference files too.
"""

import argparse
import re
import shutil
import subprocess
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from edgecal import runtime
from edgecal.runtime.common import defaults
from edgecal.runtime.common.reports import Table, print_blocks
from edgecal.runtime.diagnostics.hardware import LOCK_CLOCKS, clocks_locked, describe_machine
from edgecal.runtime.diagnostics.timing import interleaved
from edgecal.runtime.engine.nvidia import current_gpu
from edgecal.runtime.frames.images import load_picture
from edgecal.runtime.frames.sources import open_source

DISTINCT_FRAMES = 32


def trtexec_row(engine: Path) -> list[str]:
    label = "trtexec on the frozen engine: transfers and run, no letterbox"
    program = shutil.which("trtexec") or shutil.which("/usr/src/tensorrt/bin/trtexec")
    if program is None:
        return [label, "trtexec was not found", ""]
    # TensorRT 11 leaves the transfers out unless it is asked, and 10 does not know the option.
    options = subprocess.run([program, "--help"], capture_output=True, text=True, check=False).stdout
    flags = [flag for flag in ("--useCudaGraph", "--includeDataTransfers") if flag in options]
    printed = subprocess.check_output(
        [program, f"--loadEngine={engine}", *flags], stderr=subprocess.STDOUT, text=True
    )
    if re.search(r"graph capture.*failed|cannot be captured", printed, re.IGNORECASE):
        label += " (its graph capture failed, so by plain enqueues)"
    return [label, re.search(r"\] Latency:.*median = ([\d.]+)", printed)[1], ""]


def engine_of(model: Path, work: Path) -> Path:
    built = runtime.build(model, work / f"{model.stem}.engine")
    if built.verdict != "passed":
        raise SystemExit(f"The engine for {model} is {built.verdict}.")
    return built.engine


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="exported with --target tensorrt")
    parser.add_argument("images", help="a folder or video")
    parser.add_argument("--frozen", type=Path, help="the same model exported with --frozen, for trtexec")
    parser.add_argument(
        "--peer", type=Path, help="an engine that Ultralytics built here from the same weights"
    )
    parser.add_argument("--work", type=Path, default=Path("out/jetson"))
    arguments = parser.parse_args()
    if current_gpu() is None:
        parser.error("this needs an NVIDIA GPU and cuda-bindings")
    if clocks_locked() is False:
        parser.error(f"the clocks are not locked. {LOCK_CLOCKS}")

    frames = [
        load_picture(item.frame).pixels for item in islice(open_source(arguments.images), DISTINCT_FRAMES)
    ]
    with runtime.Detector(engine_of(arguments.model, arguments.work)) as detector:
        pipelines = {"edgecal": detector}
        if arguments.peer:
            from ultralytics import YOLO

            peer = YOLO(arguments.peer, task="detect")
            pipelines["Ultralytics"] = lambda x: peer(x, conf=defaults.THRESHOLD, verbose=False)[
                0
            ].boxes.cpu()
        turns = list(islice(cycle(frames), defaults.BENCH_WARMUP + defaults.BENCH_FRAMES))
        times = interleaved(list(pipelines.values()), turns)[:, defaults.BENCH_WARMUP :]
        rows = [
            [
                f"{name}: frame in, detections out",
                f"{np.median(seconds) * 1e3:.2f}",
                f"{np.mean([len(detect(x)) for x in frames]):.1f}",
            ]
            for (name, detect), seconds in zip(pipelines.items(), times, strict=True)
        ]
    if arguments.frozen:
        rows.append(trtexec_row(engine_of(arguments.frozen, arguments.work)))
    machine = Table("Machine", ["", ""], list(describe_machine().items()))
    print_blocks(
        [machine, Table(f"{detector.spec.precision} on {current_gpu()}", ["", "Median ms", "Boxes"], rows)]
    )
