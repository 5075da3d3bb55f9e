"""Calibrating from yes-or-no answers."""

import click

COMMANDS: tuple[click.Command, ...] = ()
