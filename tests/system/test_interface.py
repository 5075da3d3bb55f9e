"""The public interface as a whole: its types, its docstrings and the command line's use of it."""

import ast
import inspect
import subprocess
import sys
from dataclasses import fields
from typing import get_args

import click
import pytest
from support import ROOT

from edgecal import cli, runtime, sdk
from edgecal.exporters.deploy.options import FrozenKeywords, FrozenOptions
from edgecal.exporters.options import GraphKeywords, GraphOptions
from edgecal.sdk.commands.fitting import FitKeywords, FitOptions
from edgecal.sdk.datasets.options import LabelKeywords, LabelOptions
from edgecal.sdk.labelcheck.options import CheckKeywords, CheckOptions

PUBLIC = {name: getattr(package, name) for package in (runtime, sdk) for name in package.__all__}
CALLS = {name: value for name, value in PUBLIC.items() if inspect.isfunction(value)}


def keywords_of(annotation):
    """The TypedDict inside `Unpack[...]`, which is text where its module is imported lazily."""
    if not isinstance(annotation, str):
        return get_args(annotation)[0]
    name = annotation.removeprefix("Unpack[").removesuffix("]")
    modules = (module for key, module in list(sys.modules.items()) if key.startswith("edgecal."))
    return next(vars(module)[name] for module in modules if name in vars(module))


def commands(group=cli.edgecal):
    for command in group.commands.values():
        yield from commands(command) if isinstance(command, click.Group) else [command]


@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_typed_and_documented_and_refuses_a_misspelt_keyword(name):
    call = CALLS[name]
    parameters = inspect.signature(call).parameters.values()
    assert all(x.name in call.__doc__ for x in parameters)
    assert all("Unpack" in str(x.annotation) for x in parameters if x.kind is x.VAR_KEYWORD)
    required = {x.name: "absent" for x in parameters if x.default is x.empty and x.kind is not x.VAR_KEYWORD}
    with pytest.raises(TypeError, match="unexpected keyword argument 'treshold'"):
        call(**required, treshold=0.5)


@pytest.mark.parametrize(
    ("keywords", "options"),
    [
        (CheckKeywords, CheckOptions),
        (FitKeywords, FitOptions),
        (FrozenKeywords, FrozenOptions),
        (GraphKeywords, GraphOptions),
        (LabelKeywords, LabelOptions),
    ],
)
def test_no_keyword_is_accepted_and_then_dropped(keywords, options):
    assert set(keywords.__annotations__) == {field.name for field in fields(options)}


def test_help_imports_no_large_library():
    program = "import sys, edgecal.cli; print([x for x in ('numpy', 'rich', 'msgspec') if x in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


@pytest.mark.parametrize("command", list(commands()), ids=lambda command: command.name)
def test_every_option_of_a_command_reaches_a_parameter(command):
    """Those that its function does not name must be among the keywords that it passes on."""
    named = inspect.signature(command.callback).parameters
    passed_on = {x.name for x in command.params} - set(named)
    if passed_on:
        (rest,) = (x for x in named.values() if x.kind is x.VAR_KEYWORD)
        assert passed_on <= set(keywords_of(rest.annotation).__annotations__)
    assert command.help


@pytest.mark.parametrize(("room", "forbidden"), [("runtime", ("exporters", "sdk")), ("exporters", ("sdk",))])
def test_imports_run_one_way(room, forbidden):
    for path in (ROOT / room).rglob("*.py"):
        imports = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom))
        assert not [
            x.module for x in imports if x.module.startswith(tuple(f"edgecal.{r}" for r in forbidden))
        ]
