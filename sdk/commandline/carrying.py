"""The command that carries a calibrator to other prompts."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from edgecal.sdk.commandline.common import (
    BACKEND,
    COUNT,
    JSON,
    MODEL,
    OVERWRITE,
    command,
    flag,
    option,
    output,
    show,
    together,
)
from edgecal.sdk.commandline.labels import CHECK, DATA
from edgecal.sdk.methods import CARRY_FRAMES

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from edgecal.sdk.commands.carrying import CarryKeywords


@command
@together(MODEL, click.argument("source"), output("The new calibrator, a .json file."))
@option("--prompts", "The new prompts of a live model: a,b,c, or a file of them.")
@option("--to", "Another export of the same detector, with the new prompts.", metavar="FILE")
@option("--calibrator", "The calibrator to carry over. [the model's own]", metavar="FILE")
@flag("--refit", "SOURCE is a labelled data set: fit on it afresh.")
@option("--limit", f"Use only this many frames. [{CARRY_FRAMES}; all with --refit]", COUNT)
@together(DATA, CHECK, BACKEND, OVERWRITE, JSON)
def carry(
    model: str,
    source: str,
    output: str,
    prompts: str | None = None,
    to: str | None = None,
    calibrator: str | None = None,
    refit: bool = False,
    limit: int | None = None,
    backend: str | None = None,
    threads: int | None = None,
    overwrite: bool = False,
    as_json: bool = False,
    **options: Unpack[CarryKeywords],
) -> None:
    """Carry a calibrator to other prompts, correcting for how the scores move.

    SOURCE is a folder of images or a video, and needs no labels.
    """
    from edgecal.sdk.commands import carrying

    result = carrying.carry(
        model,
        source,
        output,
        prompts=prompts,
        to=to,
        calibrator=calibrator,
        refit=refit,
        limit=limit,
        backend=backend,
        threads=threads,
        overwrite=overwrite,
        **options,
    )
    show(result, carrying.render_carried, as_json)


COMMANDS = (carry,)
