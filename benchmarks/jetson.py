"""With TensorRT and a GPU: edgecal's engine beside Ultralytics' and trtexec, from one .pt file."""

import argparse
import re
import shutil
import subprocess
from itertools import cycle, islice
from pathlib import Path

from common import print_machine, print_table
from contenders import Contender, Race

from edgecal import runtime, sdk
from edgecal.runtime.engine.nvidia import current_gpu


def trtexec_ms(engine: Path) -> str:
    program = shutil.which("trtexec") or shutil.which("/usr/src/tensorrt/bin/trtexec")
    if program is None:
        return "trtexec was not found"
    printed = subprocess.check_output([program, f"--loadEngine={engine}", "--useCudaGraph"], text=True)
    return re.search(r"\] Latency:.*median = ([\d.]+)", printed)[1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="an Ultralytics .pt file with its prompts set")
    parser.add_argument("dataset", type=Path, help="labelled images")
    parser.add_argument("--work", type=Path, default=Path("out/jetson"))
    options = parser.parse_args()
    if current_gpu() is None:
        parser.error("this needs an NVIDIA GPU and cuda-bindings")
    from ultralytics import YOLO

    ours, frozen = options.work / "calibrated.onnx", options.work / "frozen.onnx"
    sdk.calibrate(options.checkpoint, options.dataset, ours, target="tensorrt", precision="fp16")
    sdk.export(ours, frozen, frozen=True, images=options.dataset)
    for model in (ours, frozen):
        if (verdict := runtime.build(model, model.with_suffix(".engine")).data["verdict"]) != "passed":
            parser.exit(1, f"The engine for {model} is {verdict}.\n")
    # Ultralytics' engine is the same network with NMS done afterwards, in Python.
    theirs = YOLO(shutil.copy(options.checkpoint, options.work / "peer.pt")).export(
        format="engine", half=True
    )
    contenders = [
        Contender("Ultralytics", Path(theirs), False),
        Contender("edgecal", ours.with_suffix(".engine"), True),
    ]
    with Race(contenders) as race:
        timings = race.time(list(islice(cycle(sdk.read_dataset(options.dataset).image_paths), 300)), 0.25)
    rows = [
        [f"{name}, frame in and detections out", f"{ms:.2f}", f"{boxes:.1f}"]
        for name, (ms, boxes) in timings.items()
    ]
    rows.append(
        ["trtexec on the frozen engine, with no letterbox", trtexec_ms(frozen.with_suffix(".engine")), ""]
    )
    print_machine()
    print_table(f"FP16 on {current_gpu()}", ["", "Median ms", "Boxes"], rows)
