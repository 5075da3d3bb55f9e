"""The command line. Every command is one call of `edgecal.sdk` or `edgecal.runtime`."""

import sys

import click

from edgecal import __version__
from edgecal.runtime.errors import EdgecalError
from edgecal.sdk.commandline import (
    carrying,
    device,
    exporting,
    fitting,
    labels,
    prompts,
    regressor,
    review,
    running,
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__)
def edgecal() -> None:
    """Make a YOLO-World detector's confidences true, and run it on the edge."""


for subject in (running, fitting, review, labels, exporting, prompts, carrying, device, regressor):
    for command in subject.COMMANDS:
        edgecal.add_command(command)


def main() -> None:
    try:
        edgecal()
    except EdgecalError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(1)


if __name__ == "__main__":
    main()
