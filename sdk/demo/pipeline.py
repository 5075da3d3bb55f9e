"""The whole pipeline on synthetic scenes, with no download and no GPU."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from edgecal.runtime.common import defaults
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.outputs import Output
from edgecal.runtime.common.reports import Block
from edgecal.sdk.commands.calibration import calibrate
from edgecal.sdk.commands.collection import collect
from edgecal.sdk.commands.detection import detect
from edgecal.sdk.commands.evaluation import evaluate
from edgecal.sdk.demo.files import check_folder
from edgecal.sdk.demo.scenes import write_scenes
from edgecal.sdk.reports.rendering import Findings, render_findings

_FIT_SCENES, _TEST_SCENES, _PICTURES = range(500), range(500, 1000), 8


@dataclass(frozen=True)
class Demo:
    """What `run_demo` did."""

    folder: Path
    files: dict[str, str]
    """The calibrated model, its run, calibrator and report."""
    evaluation: Findings
    """On scenes that the fit never saw."""

    @property
    def detector(self) -> Path:
        """The source model, not calibrated."""
        return self.folder / "detector.onnx"

    @property
    def frames(self) -> Path:
        return self.folder / "scenes/images"

    @property
    def data(self) -> dict[str, Any]:
        return self.evaluation.data | {"synthetic": True, "files": self.files}


def run_demo(output: PathLike = defaults.DEMO_FOLDER, *, overwrite: bool = False) -> Demo:
    """Calibrate a small detector on synthetic scenes, and judge it on others.

    Args:
        output: The folder for the scenes, the models and the results.
        overwrite: Replace files there that no earlier demo wrote.

    Returns:
        The figures, and the files that were written.

    Raises:
        EdgecalError: The folder cannot be written, or holds a file of yours under one of the demo's names.
    """
    folder, detector = (
        Path(output),
        resources.files("edgecal.sdk.demo").joinpath("detector.onnx").read_bytes(),
    )
    check_folder(folder, detector, [*_FIT_SCENES, *_TEST_SCENES], _TEST_SCENES[:_PICTURES], overwrite)
    to_fit = write_scenes(folder / "scenes/fit.json", _FIT_SCENES)
    to_test = write_scenes(folder / "scenes/test.json", _TEST_SCENES)
    source, model = folder / "detector.onnx", folder / "calibrated.onnx"
    Output(source).write(detector)
    files = calibrate(source, to_fit, model, overwrite=True).files
    run = collect(model, to_test, folder / "test.run.npz", overwrite=True)
    detect(model, to_test, draw=folder / "pictures", limit=_PICTURES, overwrite=True)
    return Demo(folder, files, evaluate(run, calibrator=files["calibrator"]))


def render_demo(demo: Demo) -> Iterator[Block]:
    yield (
        "These scenes are synthetic, and the detector is a small one trained on such scenes: "
        "it is not YOLO-World. "
        f"It was calibrated on {len(_FIT_SCENES)} scenes and is judged here on {len(_TEST_SCENES)} others."
    )
    yield from render_findings(demo.evaluation)
    yield (
        f"Annotated pictures are in {demo.folder / 'pictures'}, "
        f"the report is {demo.files['report']} and the model {demo.files['model']}. "
        "To try calibrating without labels, run: edgecal demo --review"
    )
