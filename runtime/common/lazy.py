"""Package attributes that import their module on first use, which keeps start-up short."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from edgecal.runtime.errors import needs_extra


def lazy_exports(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """Return a module-level `__getattr__`; `modules` maps each public name to its submodule."""

    def load(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with needs_extra("tools", f"'{name}'"):
            return getattr(import_module(f"{package}.{modules[name]}"), name)

    return load
