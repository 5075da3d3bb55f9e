"""The command line: options and printing. Every command is one call of `edgecal.sdk` or `edgecal.runtime`."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

import click

from edgecal import __version__
from edgecal.runtime.errors import EdgecalError

if TYPE_CHECKING:
    from edgecal.runtime.reports import Report

EXIT_STATUS = {"unverified": 3, "failed": 4}
Decorator = Callable[[Any], Any]


class Parsed(click.ParamType):
    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        try:
            return self._parse(value)
        except ValueError:
            self.fail(f"expected {self.name.upper()}; got {value!r}")


def _pair(text: str, separator: str) -> tuple[int, int]:
    first, second = text.lower().split(separator)
    return int(first), int(second)


SIZE = Parsed("HEIGHTxWIDTH", lambda text: _pair(text if "x" in text.lower() else f"{text}x{text}", "x"))
COUNT = click.IntRange(min=1)


def option(name: str, text: str, kind: Any = None, **settings: Any) -> Decorator:
    return click.option(*name.split(), help=text, type=kind, **settings)


def flag(name: str, text: str) -> Decorator:
    return click.option(name, help=text, is_flag=True)


def choice(name: str, text: str, *choices: str) -> Decorator:
    return option(name, text, click.Choice(choices))


def output(text: str) -> Decorator:
    return option("-o --output", text, required=True, metavar="PATH")


def together(*decorators: Decorator) -> Decorator:
    def decorate(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


MODEL, DATASET, RUNS = click.argument("model"), click.argument("dataset"), click.argument("runs", nargs=-1)
JSON = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
CALIBRATOR = option("--calibrator", "A calibrator file.", metavar="FILE")
CUTOFF = option(
    "--threshold",
    "On the calibrated score: a number, or a stored set such as f1. [0.25]",
    metavar="NUMBER|NAME",
)
CORRECT = option("--correct", "What correct means: an IoU threshold, 0.5:0.95 or iou. [0.5]")
VERIFY_IMAGES = option("--images", "Check on these frames instead of the reference file's.", metavar="SOURCE")
BACKEND = together(
    choice("--backend", "[by the file]", "ort-cpu", "ort-cuda", "ort-tensorrt", "openvino", "tensorrt"),
    option("--threads", "CPU threads. [all cores]", COUNT),
)
DATA = together(
    option("--images", "The images' folder, if it is not beside the labels.", metavar="DIR"),
    option("--split", "Which split of a data set's YAML file or folder. [val]"),
    option("--class-map", "LABEL=MODEL pairs with commas between, or a file of them."),
)
RESULTS = together(
    option("--detections", "A COCO results file, in place of runs.", metavar="FILE"),
    option("--labels", "Its labels.", metavar="FILE"),
)
GRAPH = together(
    choice("--target", "[cpu]", "cpu", "tensorrt", "openvino"),
    choice("--precision", "[fp32]", "fp32", "fp16", "int8"),
    option("--classes", "The model's prompts in order: a,b,c, a text or JSON file, or coco."),
    flag("--add-padding", "The model has a blank padding prompt after --classes."),
    option("--text-embeddings", "A .npy file for a model that takes text as an input.", metavar="FILE"),
    option("--input-size", "The network's input, in multiples of 32. [the model's]", SIZE),
    option("--floor", "The lowest raw score that enters NMS. [0.001]", float),
    option("--candidates", "How many (anchor, class) pairs enter NMS. [1024]", int),
    option("--nms-iou", "[0.7]", float),
    option("--survivors", "How many boxes leave NMS. [300]", int),
    option("--nms-rounds", "Rounds of the tensorrt target's NMS per run. [12]", int),
)
FROZEN = together(
    flag("--frozen", "Make the image the only input, for trtexec, DeepStream and Triton."),
    option("--frame-size", "Frozen: the camera's frames. [the input size]", SIZE),
    option("--threshold", "Frozen: the threshold to build in. [0.25]", metavar="NUMBER|NAME"),
    option("--batch", "Frozen: frames per run. [1]", int),
    choice(
        "--input-format",
        "Frozen: uint8 BGR NHWC, or float NCHW as the source took. [uint8]",
        "uint8",
        "float",
    ),
)
METHOD = together(
    option(
        "--method",
        "splines, size-splines, box-size, isotonic, platt, shared-platt, "
        "temperature or temperature-nll. [splines]",
    ),
    CORRECT,
    choice("--criterion", "How box-size picks its bins. [mse]", "mse", "ap", "brier", "log-loss"),
    flag("--floor-after-scaling", "The temperature paper's protocol; needs --floor 1e-6 when collecting."),
    flag("--training-images", "The images are ones that the detector was trained on."),
)
GOALS = together(
    option("--want-precision", "Store a threshold named precision that guarantees this.", float),
    option("--want-recall", "Store a threshold named recall that guarantees this.", float),
    option("--guarantee", "The confidence of those guarantees. [0.9]", float),
)


def call(name: str, options: dict[str, Any]) -> Any:
    """Options that were not given are left to the call's own defaults."""
    package, function = name.split(".")
    given = {key: value for key, value in options.items() if value is not None and value is not False}
    return getattr(import_module(f"edgecal.{package}"), function)(**given)


def show(report: "Report", as_json: bool) -> None:
    from edgecal.runtime.reports import print_report

    print_report(report, as_json)
    if status := EXIT_STATUS.get(report.data.get("verdict", "")):
        sys.exit(status)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__)
def edgecal() -> None:
    """Make a YOLO-World detector's confidences true, and run it on the edge."""


@edgecal.command()
@together(option("-o --output", "[edgecal-demo]", metavar="DIR"), JSON)
def demo(as_json: bool, **options: Any) -> None:
    """Run the whole pipeline on synthetic scenes."""
    show(call("sdk.run_demo", options), as_json)


@edgecal.command()
@together(MODEL, DATASET, output("The calibrated model."), DATA, METHOD, GOALS, GRAPH, FROZEN, BACKEND, JSON)
def calibrate(as_json: bool, **options: Any) -> None:
    """Collect, fit, export and report in one step."""
    show(call("sdk.calibrate", options), as_json)


@edgecal.command()
@together(MODEL, DATASET, output("The run, an .npz file."), DATA)
@option("--shard", "Collect only part I of N.", Parsed("I/N", lambda text: _pair(text, "/")))
@together(option("--limit", "Stop after this many frames.", COUNT), GRAPH, BACKEND, JSON)
def collect(as_json: bool, **options: Any) -> None:
    """Keep a model's raw detections on a data set, or without labels on images or video."""
    from edgecal.runtime.inspection import collection_report

    show(collection_report(call("sdk.collect", options), options["output"]), as_json)


@edgecal.command()
@together(RUNS, output("The calibrator, a .json file."), RESULTS, METHOD, GOALS, JSON)
def fit(as_json: bool, **options: Any) -> None:
    """Fit a calibrator on runs or on a results file."""
    show(call("sdk.fit", options).report, as_json)


@edgecal.command()
@together(click.argument("calibrator"), click.argument("detections"), output("The rescored results file."))
@together(option("--labels", "For class names and image sizes.", required=True, metavar="FILE"), JSON)
def apply(as_json: bool, **options: Any) -> None:
    """Calibrate the scores of a COCO results file."""
    show(call("sdk.apply", options), as_json)


@edgecal.command()
@together(RUNS, RESULTS, CALIBRATOR, flag("--compare", "Cross-validate every method."), CORRECT)
@together(option("--html", "Write the report with its plots here.", metavar="FILE"), JSON)
def evaluate(as_json: bool, **options: Any) -> None:
    """Measure calibration and accuracy."""
    show(call("sdk.evaluate", options), as_json)


@edgecal.command()
@together(MODEL, output("The exported model."), CALIBRATOR)
@option("--regressor", "Carry this regressor, so that the model can adapt.", metavar="FILE")
@option("--images", "Your images or data set, for INT8's ranges and for verify.", metavar="SOURCE")
@together(GRAPH, FROZEN, flag("--no-calibration", "Leave the calibration out, for bench --baseline."), JSON)
def export(as_json: bool, **options: Any) -> None:
    """Write one ONNX file: frame in, calibrated detections out."""
    show(call("sdk.export", options), as_json)


@edgecal.command()
@together(MODEL, DATASET, output("The ensemble, a .json file."))
@option(
    "--scales",
    "Of the input size. [0.75,1,1.25]",
    Parsed("a,b,c", lambda text: [*map(float, text.split(","))]),
)
@together(DATA, METHOD, GRAPH, JSON)
def tta(as_json: bool, **options: Any) -> None:
    """Calibrate test-time augmentation over several scales."""
    show(call("sdk.fit_tta", options), as_json)


@edgecal.command()
@together(MODEL, click.argument("source"), CUTOFF)
@option("--classes", "Keep only these names.", Parsed("a,b,c", lambda text: text.split(",")))
@flag("--one-label", "Keep only the most confident label of each box.")
@option(
    "--jsonl",
    "Write one JSON line per frame. [standard output, unless another output is named]",
    metavar="FILE",
)
@option("--coco", "Write a COCO results file.", metavar="FILE")
@option("--draw", "Write annotated pictures to a folder, or to an .mp4 or .avi file.", metavar="PATH")
@together(option("--limit", "Stop after this many frames.", COUNT), CALIBRATOR)
@together(flag("--adapt", "Let the model's regressor correct for drift."), DATA, BACKEND, JSON)
def detect(as_json: bool, **options: Any) -> None:
    """Detect in an image, folder, video, camera, stream or data set."""
    if not any(options[name] for name in ("jsonl", "coco", "draw")):
        options["jsonl"] = "-"
    report = call("sdk.detect", options)
    if options["jsonl"] != "-":
        show(report, as_json)


@edgecal.command()
@together(MODEL, output("The engine."), option("--workspace workspace_mib", "In MiB. [1024]", COUNT))
@together(option("--timing-cache", "[beside the engine]", metavar="FILE"), VERIFY_IMAGES, JSON)
def build(as_json: bool, **options: Any) -> None:
    """Build and verify a TensorRT engine. Exits with 3 if unverified, 4 if it failed the check."""
    show(call("runtime.build", options), as_json)


@edgecal.command()
@together(MODEL, click.argument("engine"), VERIFY_IMAGES, JSON)
def verify(as_json: bool, **options: Any) -> None:
    """Check an engine against ONNX Runtime. Exits with 4 if they disagree."""
    show(call("runtime.verify", options), as_json)


@edgecal.command()
@together(MODEL, option("--images", "Time these frames instead of made-up ones.", metavar="SOURCE"))
@together(option("--frames", "[200]", COUNT), option("--warmup", "[20]", int), CUTOFF)
@together(option("--baseline", "The same export with --no-calibration.", metavar="MODEL"), BACKEND, JSON)
def bench(as_json: bool, **options: Any) -> None:
    """Measure latency, throughput, start-up and memory."""
    show(call("runtime.bench", options), as_json)


@edgecal.command()
@together(click.argument("path"), JSON)
def inspect(as_json: bool, **options: Any) -> None:
    """Describe a model, engine, run, calibrator or regressor."""
    show(call("runtime.inspect", options), as_json)


@edgecal.command()
@together(MODEL, option("--host", "[127.0.0.1]"), option("--port", "[8000]", click.IntRange(0, 65535)))
@option("--token", "Needed on any address but loopback. Best set as EDGECAL_TOKEN.", envvar="EDGECAL_TOKEN")
@option("--calibrator", "Use this calibrator, and reload it when it changes.", metavar="FILE")
@flag("--adapt", "Let the model's regressor correct for drift.")
@option("--max-bytes", "Of one upload. [32 MiB]", COUNT)
@option("--max-pixels", "Of one image. [64 million]", COUNT)
@together(option("--max-queue", "Requests in hand before the answer is 'busy'. [32]", COUNT), BACKEND)
def serve(**options: Any) -> None:
    """Serve detections over HTTP."""
    call("runtime.serve", options)


@edgecal.group()
def regressor() -> None:
    """Predict the temperature without labels."""


@regressor.command("compare")
@together(RUNS, option("--html", "Write the four plots here.", metavar="FILE"), JSON)
def compare_logits(as_json: bool, **options: Any) -> None:
    """Compare the runs' logit distributions, pair by pair."""
    show(call("sdk.compare_logits", options), as_json)


@regressor.command("domains")
@together(MODEL, DATASET, output("A folder for the runs."), DATA)
@together(option("--limit", "Use only this many images. [300]", COUNT), BACKEND, JSON)
def derive_domains(as_json: bool, **options: Any) -> None:
    """Collect runs on blurred, noisy, darker, compressed and more distant copies of a data set."""
    show(call("sdk.derive_domains", options), as_json)


@regressor.command("fit")
@together(RUNS, output("The regressor, an .onnx file."))
@option(
    "--calibrator",
    "Train on top of this calibrator. Without tables, it predicts the temperature.",
    metavar="FILE",
)
@choice(
    "--features",
    "The paper's three sets, ours, or forward selection. [rich]",
    "moments",
    "quantiles",
    "best3",
    "rich",
    "select",
)
@choice("--model", "Kernel ridge, support vectors or Gaussian process. [krr]", "krr", "svr", "gpr")
@option("--subsets", "Image and class subsets drawn from each run. [8]", click.IntRange(0, 100))
@together(option("--bootstrap", "Runs of the paper's bootstrap. [1000; svr 0]", click.IntRange(0)), JSON)
def fit_regressor(as_json: bool, **options: Any) -> None:
    """Train a regressor on labelled runs, and validate it on unseen domains."""
    show(call("sdk.fit_regressor", options), as_json)


@regressor.command("predict")
@together(click.argument("regressor"), click.argument("source"))
@option("--model", "The exported model, if SOURCE is images or video rather than a run.")
@together(CALIBRATOR, option("--limit", "Stop after this many frames.", COUNT), JSON)
def predict_correction(as_json: bool, **options: Any) -> None:
    """Run a regressor on unlabelled input."""
    show(call("sdk.predict_correction", options), as_json)


def main() -> None:
    try:
        edgecal()
    except EdgecalError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(1)


if __name__ == "__main__":
    main()
