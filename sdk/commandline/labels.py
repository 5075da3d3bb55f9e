"""Options that say how to read labels, and the commands on label and results files."""

from typing import Any

import click

from edgecal.sdk.commandline.common import (
    JSON,
    call,
    choice,
    command,
    option,
    output,
    show_report,
    together,
)

DATA = together(
    option("--images", "The images' folder, if it is not beside the labels.", metavar="DIR"),
    option("--split", "Which split of a data set's YAML file or folder. [val]"),
    option("--class-map", "LABEL=MODEL pairs with commas between, or a file of them."),
)
RESULTS = together(
    option("--detections", "A COCO results file, in place of runs.", metavar="FILE"),
    option("--labels", "Its labels.", metavar="FILE"),
    DATA,
)
CHECK = together(
    option("--unlabelled", "Classes that the images show without boxes: leave them out.", metavar="A,B"),
    option("--absent", "Classes that are absent wherever they have no box.", metavar="A,B"),
    choice(
        "--empty-images", "Images without a box: not annotated yet, or truly empty.", "skip", "background"
    ),
)


@command
@together(click.argument("calibrator"), click.argument("detections"), output("The rescored results file."))
@together(option("--labels", "For class names and image sizes.", required=True, metavar="FILE"), JSON)
def apply(as_json: bool = False, **options: Any) -> None:
    """Calibrate the scores of a COCO results file."""
    show_report(call("sdk.apply", options), as_json)


COMMANDS = (apply,)
