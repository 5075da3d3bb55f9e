"""What the commands share: ways to declare options, and printing."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from edgecal.runtime.common import defaults
from edgecal.runtime.common.stopping import Stopped, stoppable
from edgecal.runtime.errors import needs_extra

if TYPE_CHECKING:
    from edgecal.runtime.common.reports import Block, Result

Decorator = Callable[[Any], Any]
Shown = TypeVar("Shown", bound="Result")
# A shell reports a program that a signal ended as this plus the signal's number.
_SIGNALLED = 128
PAPER_OPTIONS = "To reproduce a paper"


class Parsed(click.ParamType):
    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        try:
            return self._parse(value)
        except ValueError:
            self.fail(f"expected {self.name.upper()}; got {value!r}")


def pair(text: str, separator: str) -> tuple[int, int]:
    first, second = text.lower().split(separator)
    return int(first), int(second)


SIZE = Parsed("HEIGHTxWIDTH", lambda text: pair(text if "x" in text.lower() else f"{text}x{text}", "x"))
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


class PaperOption(click.Option):
    """Listed apart in the help, since nobody needs it to calibrate a model."""


def paper_option(name: str, text: str, kind: Any = None, **settings: Any) -> Decorator:
    return option(name, text, kind, cls=PaperOption, **settings)


class Command(click.Command):
    """Passes on only the options that were given, so that each default is the Python call's own."""

    def invoke(self, ctx: click.Context) -> Any:
        ctx.params = {name: x for name, x in ctx.params.items() if x is not None and x is not False}
        try:
            with stoppable(), needs_extra("tools", f"'{ctx.info_name}'"):
                return super().invoke(ctx)
        except Stopped as stop:
            click.echo(stop, err=True)
            ctx.exit(_SIGNALLED + stop.number)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": [], PAPER_OPTIONS: []}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                sections[PAPER_OPTIONS if isinstance(parameter, PaperOption) else "Options"].append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)


def command(function: Callable[..., None]) -> click.Command:
    return click.command(function.__name__.replace("_", "-"), cls=Command)(function)


MODEL, DATASET, RUNS = click.argument("model"), click.argument("dataset"), click.argument("runs", nargs=-1)
JSON = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
CALIBRATOR = option("--calibrator", "A calibrator file.", metavar="FILE")
CUTOFF = option(
    "--threshold",
    f"A confidence, a stored set such as f1, or person=0.5,car=0.3. [{defaults.THRESHOLD}]",
    metavar="NUMBER|NAME",
)
OVERWRITE = flag("--overwrite", "Replace files that are not earlier outputs of the same kind.")
BACKEND = together(
    choice("--backend", "[by the file]", "ort-cpu", "ort-cuda", "ort-tensorrt", "openvino", "tensorrt"),
    option("--threads", "CPU threads. [all cores]", COUNT),
)


def show(result: Shown, render: "Callable[[Shown], Iterable[Block]]", as_json: bool) -> None:
    import json

    from edgecal.runtime.common.reports import print_blocks

    if as_json:
        print(json.dumps(result.data, indent=1))
    else:
        print_blocks(render(result))
