"""Time and peak memory of the desktop commands, at the usual size and at ten times that."""

import json
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
from common import arguments, calibrated, print_machine, print_table

from edgecal.runtime import Run
from edgecal.sdk.runs.joining import join_runs

COPIES = 10
# Each command reports its own peak, since a child's `ru_maxrss` starts from its parent's size.
PROGRAM = """
from edgecal.cli import main
try:
    main()
finally:
    from edgecal.runtime.diagnostics.hardware import peak_memory_mib
    print(peak_memory_mib())
"""


def measured(*command: object) -> str:
    start = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM, *map(str, command)], text=True)
    return f"{time.perf_counter() - start:.1f} s, {float(printed.split()[-1]):.0f} MiB"


def enlarged(folder: Path, work: Path, copies: int) -> tuple[Path, Path]:
    """coco_world_n repeated, its scores jittered and each copy's classes moved along 1,203 names."""
    results, labels = work / f"large-{copies}-detections.json", work / f"large-{copies}.json"
    if not labels.exists():
        truth, found = (
            json.loads((folder / name).read_text()) for name in ("fit.json", "fit_detections.json")
        )
        random = np.random.default_rng(0)

        def moved(row: dict, copy: int) -> dict:
            return row | {
                "image_id": row["image_id"] * 100 + copy,
                "category_id": (row["category_id"] + 31 * copy) % 1203 + 1,
            }

        with results.open("wb") as file:
            for copy in range(copies):
                powers = random.uniform(0.97, 1.03, len(found)).tolist()
                rows = [
                    moved(row, copy) | {"score": round(row["score"] ** x, 6)}
                    for row, x in zip(found, powers, strict=True)
                ]
                file.write((b"," if copy else b"[") + msgspec.json.encode(rows)[1:-1])
            file.write(b"]")
        document = {
            "categories": [{"id": i, "name": f"class {i}"} for i in range(1, 1204)],
            "images": [x | {"id": x["id"] * 100 + copy} for copy in range(copies) for x in truth["images"]],
            "annotations": [moved(row, copy) for copy in range(copies) for row in truth["annotations"]],
        }
        labels.write_bytes(msgspec.json.encode(document))
    return results, labels


if __name__ == "__main__":
    options = arguments(__doc__).parse_args()
    data, work, folder = options.data, options.work, options.data / "detections/coco_world_n"
    model = calibrated(data, work)
    print_machine()
    columns = []
    for results, labels in [
        (folder / "fit_detections.json", folder / "fit.json"),
        enlarged(folder, work, COPIES),
    ]:
        given, calibrator = ["--detections", results, "--labels", labels], work / "scale.json"
        commands = {
            "fit": ["fit", *given, "-o", calibrator],
            "apply": ["apply", calibrator, results, "--labels", labels, "-o", work / "scale-out.json"],
            "evaluate": ["evaluate", *given, "--calibrator", calibrator],
        }
        columns.append([measured(*command) for command in commands.values()])
    print_table(
        "On results files",
        ["Detections", "252,048", "2.5 million"],
        list(zip(commands, *columns, strict=True)),
    )

    usual, large = model.with_suffix(".run.npz"), work / "large.npz"
    run = Run.load(usual)
    join_runs([replace(run, image_names=np.char.add(run.image_names, str(copy))) for copy in range(10)]).save(
        large
    )
    rows = [
        [title, *(measured(*command(path)) for path in (usual, large))]
        for title, command in {
            "fit": lambda path: ["fit", path, "-o", work / "scale.json"],
            "evaluate --html": lambda path: [
                "evaluate",
                path,
                "--calibrator",
                work / "scale.json",
                "--html",
                work / "scale.html",
            ],
            "regressor compare": lambda path: ["regressor", "compare", path, path, path],
            "inspect": lambda path: ["inspect", path],
        }.items()
    ]
    print_table(f"On runs ({len(run.logits):,} logits in the first)", ["Images", "453", "4,530"], rows)
    sources = [data / f"models/{name}.onnx" for name in ("world_n_coco80", "world_n_1203")]
    rows = [["export", *(measured("export", x, "-o", work / "scale.onnx") for x in sources)]]
    print_table("On the stand-in", ["Classes", "80", "1,203"], rows)
