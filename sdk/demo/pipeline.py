"""The whole pipeline on synthetic scenes, with no download and no GPU."""

from importlib import resources
from pathlib import Path

from edgecal.runtime.common.files import PathLike, write_bytes
from edgecal.runtime.common.reports import Report
from edgecal.sdk.commands.calibration import calibrate
from edgecal.sdk.commands.collection import collect
from edgecal.sdk.commands.detection import detect
from edgecal.sdk.commands.evaluation import evaluate
from edgecal.sdk.demo.scenes import write_scenes

_FIT_SCENES, _TEST_SCENES, _PICTURES = 500, 500, 8


def run_demo(output: PathLike = "edgecal-demo") -> Report:
    folder = Path(output)
    to_fit = write_scenes(folder / "scenes/fit.json", range(_FIT_SCENES))
    to_test = write_scenes(folder / "scenes/test.json", range(_FIT_SCENES, _FIT_SCENES + _TEST_SCENES))
    source, model = folder / "detector.onnx", folder / "calibrated.onnx"
    write_bytes(source, resources.files("edgecal.sdk.demo").joinpath("detector.onnx").read_bytes())
    files = calibrate(source, to_fit, model).data["files"]
    figures = evaluate(collect(model, to_test, folder / "test.run.npz"), calibrator=files["calibrator"])
    detect(model, to_test, draw=folder / "pictures", limit=_PICTURES)
    opening = (
        "These scenes are synthetic, and the detector is a small one trained on such scenes: "
        "it is not YOLO-World. "
        f"It was calibrated on {_FIT_SCENES} scenes and is judged here on {_TEST_SCENES} others."
    )
    closing = (
        f"Annotated pictures are in {folder / 'pictures'}, "
        f"the report is {files['report']} and the model {model}."
    )
    return Report(figures.data | {"synthetic": True, "files": files}, [opening, *figures.blocks, closing])
