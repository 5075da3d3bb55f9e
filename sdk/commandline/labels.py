"""Options that say how to read labels, and the commands on label and results files."""

from typing import TYPE_CHECKING

import click
from typing_extensions import Unpack

from edgecal.sdk.choices import BOX_FORMATS, EMPTY_IMAGES, RESULTS_IDS
from edgecal.sdk.commandline.common import (
    JSON,
    OVERWRITE,
    choice,
    command,
    flag,
    option,
    output,
    show,
    together,
)

if TYPE_CHECKING:
    from edgecal.sdk.datasets.options import LabelKeywords

DATA = together(
    option("--images", "The images' folder, if it is not beside the labels.", metavar="DIR"),
    option("--split", "Which split of the data set. [val, else test, else the rest]", metavar="NAME"),
    option("--class-map", "LABEL=MODEL pairs with commas between, or a file of them.", metavar="PAIRS|FILE"),
    choice("--box-format", "What a labelled box's four numbers are. [by the format]", *BOX_FORMATS),
    option("--class-offset", "Add this to the class number of every labelled box.", int, metavar="N"),
)
RESULTS_READING = together(
    DATA,
    choice("--results-box-format", "What a detection's four numbers are. [xywh]", *BOX_FORMATS),
    choice("--results-ids", "What a detection's category_id is. [by the labels]", *RESULTS_IDS),
)
RESULTS = together(
    option("--detections", "A COCO results file, in place of runs.", metavar="FILE"),
    option("--labels", "Its labels.", metavar="DATASET"),
    RESULTS_READING,
)
CHECK = together(
    option("--unlabelled", "Classes that the images show without boxes: leave them out.", metavar="A,B"),
    option("--absent", "Classes that are absent wherever they have no box.", metavar="A,B"),
    choice("--empty-images", "Images without a box: not annotated yet, or truly empty.", *EMPTY_IMAGES),
    flag("--reviewed", "The labels began as this model's boxes, and a person has checked them all."),
)


@command
@together(click.argument("calibrator"), click.argument("detections"), output("The rescored results file."))
@option("--labels", "For class names and image sizes.", required=True, metavar="DATASET")
@together(RESULTS_READING, OVERWRITE, JSON)
def apply(
    calibrator: str,
    detections: str,
    labels: str,
    output: str,
    overwrite: bool = False,
    as_json: bool = False,
    **options: "Unpack[LabelKeywords]",
) -> None:
    """Calibrate the scores of a COCO results file."""
    from edgecal import sdk
    from edgecal.sdk.commands.rescoring import render_rescored

    show(
        sdk.apply(calibrator, detections, labels, output, overwrite=overwrite, **options),
        render_rescored,
        as_json,
    )


COMMANDS = (apply,)
