"""`export`, and the options that shape a graph."""

from typing import Any

from edgecal.sdk.commandline.common import (
    CALIBRATOR,
    JSON,
    MODEL,
    SIZE,
    call,
    choice,
    command,
    flag,
    option,
    output,
    show_report,
    together,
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


@command
@together(MODEL, output("The exported model."), CALIBRATOR)
@option("--regressor", "Carry this regressor, so that the model can adapt.", metavar="FILE")
@option("--images", "Your images or data set, for INT8's ranges and for verify.", metavar="SOURCE")
@together(GRAPH, FROZEN, flag("--no-calibration", "Leave the calibration out, for bench --baseline."), JSON)
def export(as_json: bool = False, **options: Any) -> None:
    """Write one ONNX file: frame in, calibrated detections out."""
    show_report(call("sdk.export", options), as_json)


COMMANDS = (export,)
