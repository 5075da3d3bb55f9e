"""`export`, and the options that shape a graph."""

from typing import TYPE_CHECKING, Literal, get_args

import click

from edgecal.runtime.common import defaults
from edgecal.runtime.formats.targets import (
    DEFAULT_PRECISION,
    DEFAULT_TARGET,
    INT8_TOLERANCE,
    PROFILES,
    Precision,
)
from edgecal.sdk.commandline.common import (
    CALIBRATOR,
    JSON,
    MODEL,
    OVERWRITE,
    SIZE,
    choice,
    command,
    flag,
    option,
    output,
    show,
    together,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from edgecal.sdk.commands.exporting import ExportKeywords

_PROMPTS = together(
    option("--classes", "The prompts in order: a,b,c, a text, YAML or JSON file, or coco."),
    option("--max-prompts", "Let the prompts change on the device, up to this many.", int),
    option("--template", "What the text encoder reads, such as 'a photo of a NAME'. [the model's]"),
    option("--text-model", "CLIP's folder or hub name, where a checkpoint needs it.", metavar="NAME"),
    option("--text-embeddings", "A .npy file with a row per prompt, instead of CLIP.", metavar="FILE"),
    flag("--add-padding", "The model has a blank padding prompt after --classes."),
    flag("--no-padding", "Do not add the padding prompt to an official .pth checkpoint."),
    flag("--rename-classes", "Let --classes relabel the classes that are built into a graph."),
)
GRAPH = together(
    choice("--target", f"What will run the model. [{DEFAULT_TARGET}]", *PROFILES),
    choice("--precision", f"Of the network. [{DEFAULT_PRECISION}]", *get_args(Precision)),
    option(
        "--int8-tolerance",
        f"How far INT8 may move results; inf quantises every layer. [{INT8_TOLERANCE}]",
        float,
    ),
    _PROMPTS,
    option("--input-size", "The network's input, in multiples of 32. [the model's]", SIZE),
    option("--floor", f"The lowest raw score that enters NMS. [{defaults.FLOOR}]", float),
    option("--candidates", f"How many (anchor, class) pairs enter NMS. [{defaults.CANDIDATES}]", int),
    option("--nms-iou", f"The overlap at which NMS drops a box. [{defaults.NMS_IOU}]", float),
    option("--survivors", f"How many boxes leave NMS. [{defaults.SURVIVORS}]", int),
    option("--nms-rounds", f"Rounds of the tensorrt target's NMS per run. [{defaults.NMS_ROUNDS}]", int),
)
FROZEN = together(
    flag("--frozen", "Make the image the only input, for trtexec, DeepStream and Triton."),
    option("--frame-size", "Frozen: the camera's frames. [the input size]", SIZE),
    option(
        "--threshold", f"Frozen: the threshold to build in. [{defaults.THRESHOLD}]", metavar="NUMBER|NAME"
    ),
    option("--batch", "Frames per run, for several cameras. [1]", int),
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
@together(GRAPH, FROZEN, flag("--no-calibration", "Leave the calibration out, for bench --baseline."))
@choice(
    "--for consumer",
    "Write a folder for this runtime: model, configuration and labels.",
    "deepstream",
    "triton",
)
@together(OVERWRITE, JSON)
def export(
    model: str,
    output: str,
    calibrator: str | None = None,
    regressor: str | None = None,
    images: str | None = None,
    consumer: Literal["deepstream", "triton"] | None = None,
    overwrite: bool = False,
    as_json: bool = False,
    **options: "Unpack[ExportKeywords]",
) -> None:
    """Write one ONNX file: frame in, calibrated detections out.

    MODEL is an ONNX file, a checkpoint (.pt or .pth), or OWL-ViT's folder or hub name.
    """
    from edgecal.sdk.commands import exporting, handover

    if consumer:
        if regressor:
            raise click.UsageError(f"{consumer} cannot adapt a model, so --for takes no --regressor.")
        folder = handover.hand_over(
            model, output, to=consumer, calibrator=calibrator, images=images, overwrite=overwrite, **options
        )
        show(folder, handover.render_hand_over, as_json)
        return
    result = exporting.export(
        model,
        output,
        calibrator=calibrator,
        regressor=regressor,
        images=images,
        overwrite=overwrite,
        **options,
    )
    show(result, exporting.render_export, as_json)


COMMANDS = (export,)
