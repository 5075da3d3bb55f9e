"""What the benchmarks share: where the data lies, and how results are printed."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from edgecal.runtime.diagnostics.hardware import describe_machine

# The peers report usage and install packages unless told not to; OpenVINO keeps quiet in CI.
os.environ |= {"CI": "true", "YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}
# Without cached bytecode every start would compile its libraries anew, which hurts the peers most.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the test data's folder")
    parser.add_argument("--work", type=Path, default=Path("out/benchmarks"), help="keeps exports and runs")
    return parser


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """As Markdown, ready for docs/figures.md."""
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n{title}\n", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n", flush=True)


def print_machine() -> None:
    print("; ".join(f"{name} {value}" for name, value in describe_machine().items()))


def calibrated(data: Path, work: Path, name: str = "world_n_coco80", **options: object) -> Path:
    """The model calibrated on COCO's `fit` images, made once."""
    from edgecal.sdk import calibrate

    path = work / f"{'-'.join([name, *map(str, options.values())])}.onnx"
    if not path.exists():
        calibrate(data / f"models/{name}.onnx", data / "coco/fit.json", path, **options)
    return path
