"""The calibration methods. Each is a function from samples to tables; a new one is a file and a line here."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from inspect import signature
from typing import TYPE_CHECKING, Any

from edgecal.runtime.common import defaults
from edgecal.runtime.errors import EdgecalError

if TYPE_CHECKING:
    from edgecal.sdk.methods.samples import Fitted, Samples

DEFAULT_METHOD = defaults.METHOD
RAW = "raw"
# How many frames show how the scores move with the prompts, unless the user says.
CARRY_FRAMES = 300


@dataclass(frozen=True)
class Method:
    module: str
    function: str
    simpler: tuple[str, ...]
    """What it gives way to if held-out images show it to be worse."""


METHODS = {
    "splines": Method("splines", "fit_splines", (RAW, "shared-platt")),
    "size-splines": Method("splines", "fit_size_splines", (RAW, "shared-platt")),
    "box-size": Method("box_size", "fit_box_size", (RAW,)),
    "isotonic": Method("isotonic", "fit_isotonic", (RAW,)),
    "platt": Method("platt", "fit_platt", (RAW, "shared-platt")),
    "shared-platt": Method("platt", "fit_shared_platt", (RAW,)),
    "temperature": Method("temperature", "fit_grid", (RAW,)),
    "temperature-nll": Method("temperature", "fit_likelihood", (RAW,)),
}


def fitter(name: str, **options: Any) -> "Callable[[Samples], Fitted]":
    if name not in METHODS:
        raise EdgecalError(f"The method must be one of {', '.join(METHODS)}; got {name!r}.")
    function = getattr(import_module(f"{__name__}.{METHODS[name].module}"), METHODS[name].function)
    given = {key: value for key, value in options.items() if value not in (None, False)}
    if foreign := [key for key in given if key not in signature(function).parameters]:
        raise EdgecalError(f"The method {name} takes no --{foreign[0].replace('_', '-')}. Leave it out.")
    return lambda samples: function(samples, **given)
