"""What each way of calling edgecal costs: calibration, monitoring, files and the server."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import cv2
import numpy as np
from common import arguments, calibrated, print_machine, print_table

from edgecal import sdk
from edgecal.runtime import Detector
from edgecal.runtime.diagnostics.timing import interleaved
from edgecal.runtime.frames.sources import open_source

EDGECAL = [sys.executable, "-m", "edgecal.cli"]
ROUNDS = 7


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def help_time() -> None:
    times = [seconds(lambda: subprocess.check_output([*EDGECAL, "--help"])) for _ in range(ROUNDS)]
    print_table("The command line", ["", "Seconds"], [["`edgecal --help`", f"{np.median(times):.2f}"]])


def overheads(model: Path, baseline: Path, frames: list[np.ndarray]) -> None:
    rows = []
    for threshold in (0.25, 0.001):
        detectors = [Detector(baseline, monitor=False), Detector(model, monitor=False), Detector(model)]
        times = interleaved([lambda x, d=d, t=threshold: d(x, t) for d in detectors], frames)
        # In twos, since the monitor looks at every second frame.
        plain, calibrating, monitoring = times[:, : len(frames) // 2 * 2].reshape(3, -1, 2).sum(axis=2)
        rows.append(
            [
                threshold,
                *(
                    f"{np.median(a / b) - 1:.1%}"
                    for a, b in ((calibrating, plain), (monitoring, calibrating))
                ),
            ]
        )
    print_table("Share of frame time", ["Threshold", "Context, temperature and tables", "Monitoring"], rows)


def against_memory(detector: Detector, frames: list[np.ndarray], call: Callable[[], object]) -> str:
    """Frames per second as a share of a plain loop over decoded frames."""
    ratios = [seconds(lambda: [detector(frame) for frame in frames]) / seconds(call) for _ in range(ROUNDS)]
    return f"{np.median(ratios):.0%}"


def files(model: Path, paths: list[Path], work: Path) -> None:
    detector, folder, frames = Detector(model), work / "folder", [cv2.imread(str(path)) for path in paths]
    folder.mkdir(exist_ok=True)
    writer = cv2.VideoWriter(str(work / "clip.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 30, (1280, 720))
    for number, path in enumerate(paths):
        (folder / path.name).write_bytes(path.read_bytes())
        # A slow pan over each picture, since video is not a slide show.
        writer.write(np.roll(cv2.resize(frames[number // 10], (1280, 720)), 4 * (number % 10), axis=1))
    writer.release()
    rows = []
    for title, source in (("Folder of JPEGs", folder), ("720p video", work / "clip.mp4")):
        decoded = frames if source.is_dir() else [item.frame for item in open_source(source)]
        calls = (
            lambda s=source: sdk.detect(detector, s, jsonl=work / "out.jsonl"),
            lambda s=source: sdk.collect(detector, s, work / "out.npz"),
        )
        rows.append([title, *(against_memory(detector, decoded, call) for call in calls)])
    print_table(f"Share of in-memory throughput, {len(paths)} frames", ["", "`detect`", "`collect`"], rows)


def server(model: Path, paths: list[Path]) -> None:
    """32 clients on the same cores, a tenth of the requests malformed, and a calibrator swap per round."""
    calibrator, detector = model.with_suffix(".live.json"), Detector(model)
    calibrator.write_bytes(model.with_suffix(".calibrator.json").read_bytes())
    bodies, expected = [path.read_bytes() for path in paths], [detector(path).to_records() for path in paths]
    command = [*EDGECAL, "serve", model, "--port", "0", "--calibrator", calibrator]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process,
        ThreadPoolExecutor(32) as clients,
    ):
        port, busy, memory = int(process.stderr.readline().rpartition(":")[2]), [], []

        def ask(number: int) -> None:
            if number == len(paths) // 2:
                detector.calibrator.save(calibrator)
            connection = HTTPConnection("127.0.0.1", port, timeout=60)
            connection.request("POST", "/detect", bodies[number] if number >= 0 else bodies[0][:999])
            response = connection.getresponse()
            answer = json.loads(response.read())
            busy.append(response.status == 503)
            assert response.status == 503 or (
                answer["detections"] == expected[number] if number >= 0 else response.status == 400
            )

        requests = [
            x for number in range(len(paths)) for x in ([number, -1] if number % 9 == 0 else [number])
        ]
        ratios = []
        try:
            for _ in range(ROUNDS):
                ratios.append(
                    seconds(lambda: [detector(x) for x in paths])
                    / seconds(lambda: list(clients.map(ask, requests)))
                )
                memory.append(int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) / 256)
        finally:
            process.terminate()
    row = [
        len(busy),
        sum(busy),
        f"{np.median(ratios):.0%}",
        f"{memory[0]:.0f}, {memory[ROUNDS // 2]:.0f}, {memory[-1]:.0f}",
    ]
    print_table(
        "The server",
        ["Requests", "Busy", "Share of in-process throughput", "MiB: early, midway, last"],
        [row],
    )


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--parts", default="help,overheads,files,server")
    options = parser.parse_args()
    source, model = options.data / "models/world_n_coco80.onnx", calibrated(options.data, options.work)
    images = list(sdk.read_dataset(options.data / "coco/test.json").image_paths)
    baseline = options.work / "baseline.onnx"
    sdk.export(source, baseline, no_calibration=True)
    parts = {
        "help": help_time,
        "overheads": lambda: overheads(model, baseline, [cv2.imread(str(path)) for path in images]),
        "files": lambda: files(model, images[:100], options.work),
        "server": lambda: server(model, images[:150]),
    }
    print_machine()
    for part in options.parts.split(","):
        parts[part]()
