"""The command for live prompts."""

import click

from edgecal.sdk.commandline.common import JSON, MODEL, OVERWRITE, command, output, show, together


@command
@together(MODEL, click.argument("prompts"), output("The prompts file, ending in .npz."), OVERWRITE, JSON)
def encode(model: str, prompts: str, output: str, overwrite: bool = False, as_json: bool = False) -> None:
    """Encode words into a small file, for a device without the text encoder.

    PROMPTS are names with commas between, or a text file with one per line.
    """
    from edgecal.runtime.prompts import encoding

    show(encoding.encode(model, prompts, output, overwrite=overwrite), encoding.render_prompts, as_json)


COMMANDS = (encode,)
