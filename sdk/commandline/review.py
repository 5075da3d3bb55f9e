"""Calibrating from footage that has no labels."""

from typing import TypedDict

import click
from typing_extensions import Unpack

from edgecal import sdk
from edgecal.runtime.common import defaults
from edgecal.sdk.commandline.common import (
    BACKEND,
    COUNT,
    CUTOFF,
    JSON,
    MODEL,
    OVERWRITE,
    Parsed,
    command,
    flag,
    option,
    output,
    show,
    together,
)
from edgecal.sdk.reviewing import settings

FOOTAGE = click.argument("footage")
NAMES = Parsed("a,b,c", lambda text: [name.strip() for name in text.split(",")])


class _Shared(TypedDict, total=False):
    classes: list[str]
    frames: int
    backend: str
    threads: int
    overwrite: bool


class _ReviewOptions(_Shared, total=False):
    questions: int
    seed: int
    host: str
    port: int


class _PrelabelOptions(_Shared, total=False):
    threshold: str


@command
@together(MODEL, FOOTAGE, output("The answers, a .json file. The same command again resumes it."))
@option("--questions", f"How many answers to have in the end. [{settings.QUESTIONS}]", COUNT)
@option("--classes", "Ask about these classes only, such as a new prompt. [all]", NAMES)
@option("--frames", f"How many distinct frames to draw the questions from. [{settings.FRAMES}]", COUNT)
@option("--seed", "Another seed draws other questions. [0]", click.IntRange(min=0))
@option("--host", f"Any address but this machine's own needs a token in EDGECAL_TOKEN. [{defaults.HOST}]")
@option("--port", "The page's port. [a free one]", click.IntRange(0, 65535))
@together(flag("--no-browser", "Only print the page's address."), BACKEND, OVERWRITE, JSON)
def review(
    model: str,
    footage: str,
    output: str,
    no_browser: bool = False,
    as_json: bool = False,
    **options: Unpack[_ReviewOptions],
) -> None:
    """Answer yes or no on boxes in a video, folder or stream. No labels are needed."""
    from edgecal.sdk.reviewing.command import render_review

    show(sdk.review(model, footage, output, open_browser=not no_browser, **options), render_review, as_json)


@command
@together(MODEL, FOOTAGE, output("The folder for the frames and their boxes."))
@option("--frames", f"How many distinct frames to pick. [{settings.PRELABELLED_FRAMES}]", COUNT)
@together(
    CUTOFF, option("--classes", "List and box these classes only. [all]", NAMES), BACKEND, OVERWRITE, JSON
)
def prelabel(
    model: str, footage: str, output: str, as_json: bool = False, **options: Unpack[_PrelabelOptions]
) -> None:
    """Pick distinct frames and box them, to correct in CVAT or Label Studio."""
    from edgecal.sdk.reviewing.prelabels import render_prelabels

    show(sdk.prelabel(model, footage, output, **options), render_prelabels, as_json)


COMMANDS = (review, prelabel)
