"""`inspect`: what a model, engine, ensemble, regressor, run or calibrator holds."""

import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from edgecal.runtime.backends import ENGINE_SUFFIXES
from edgecal.runtime.calibration.calibrator import Calibrator
from edgecal.runtime.common import kinds
from edgecal.runtime.common.files import PathLike, decode_versioned, read_text, stated_format
from edgecal.runtime.common.reports import Block, Table
from edgecal.runtime.formats.descriptions import describe_calibrator, describe_model, describe_run
from edgecal.runtime.formats.metadata import read_spec
from edgecal.runtime.formats.run import Run
from edgecal.runtime.formats.spec import ModelSpec
from edgecal.runtime.prompts import files as prompt_files
from edgecal.runtime.prompts.files import Prompts

if TYPE_CHECKING:
    from edgecal.runtime.adaptation.regressor import RegressorInfo
    from edgecal.runtime.engine.description import EngineInfo

_MOST_NAMES = 100
_PLAIN_WORDS = {
    "correct": "a box is right at IoU",
    "images_that_filled_the_candidates": "images with more weak candidates than NMS takes",
    "images_that_filled_the_survivors": "images with more boxes than the model returns",
}


@dataclass(frozen=True)
class Inspection:
    """A file's content. Only the fields that its kind has are set."""

    path: Path
    kind: Literal["model", "engine", "ensemble", "regressor", "run", "calibrator", "prompts"]
    model: ModelSpec | None = None
    engine: "EngineInfo | None" = None
    regressor: "RegressorInfo | None" = None
    run: Run | None = None
    calibrator: Calibrator | None = None
    prompts: Prompts | None = None
    members: tuple[str, ...] = ()
    """An ensemble's model files."""

    @property
    def data(self) -> dict[str, Any]:
        data: dict[str, Any] = {"kind": self.kind}
        if self.engine:
            data |= {"backend": "tensorrt", "built_with": self.engine.tensorrt, "built_for": self.engine.gpu}
            data["multiprocessors"] = self.engine.multiprocessors
        if self.model:
            data.setdefault("backend", self.model.profile.backend)
            return data | describe_model(self.model)
        if self.regressor:
            fields = ("predicts", "model", "features", "validated", "validation")
            return data | {name: getattr(self.regressor, name) for name in fields}
        if self.prompts is not None:
            return data | self.prompts.data
        if self.run:
            return data | describe_run(self.run)
        if self.members:
            data["models"] = self.members
        return data | (describe_calibrator(self.calibrator, alone=True) if self.calibrator else {})


def inspect(path: PathLike) -> Inspection:
    """Read any file that edgecal wrote.

    Args:
        path: An exported model, an engine, an ensemble, a regressor, a run, a calibrator or prompts.

    Returns:
        Its content, with a summary in `data`.

    Raises:
        EdgecalError: The file is unreadable, is none of those, or comes from a newer release.
    """
    place = Path(path)
    if place.suffix == ".json":
        return _inspect_json(place)
    if prompt_files.KIND.includes(place):
        return Inspection(place, "prompts", prompts=Prompts.load(place))
    if place.suffix == ".npz" or zipfile.is_zipfile(place):
        return Inspection(place, "run", run=Run.load(place))
    if place.suffix in ENGINE_SUFFIXES:
        from edgecal.runtime.engine.description import read_engine

        engine = read_engine(place)[1]
        return Inspection(
            place, "engine", model=engine.model, engine=engine, calibrator=engine.model.calibrator
        )
    if kinds.REGRESSOR.includes(place):
        from edgecal.runtime.adaptation.regressor import Regressor

        return Inspection(place, "regressor", regressor=Regressor.load(place).info)
    spec = read_spec(place)
    return Inspection(place, "model", model=spec, calibrator=spec.calibrator)


def render_inspection(inspection: Inspection) -> Iterator[Block]:
    data = inspection.data
    of_calibrator = data.get("calibrator") or data
    thresholds = of_calibrator.pop("threshold_values", {})
    yield Table(str(inspection.path), ["", ""], list(_rows(data)))
    if thresholds:
        names = list(next(iter(thresholds.values())))
        rows = [[name, *(_threshold_text(x[name]) for x in thresholds.values())] for name in names]
        more = f", for the first {_MOST_NAMES} classes (--json has all)" if len(rows) > _MOST_NAMES else ""
        yield Table(f"Stored thresholds{more}", ["Class", *thresholds], rows[:_MOST_NAMES])


def _inspect_json(path: Path) -> Inspection:
    if stated_format(path) != "edgecal.ensemble":
        return Inspection(path, "calibrator", calibrator=Calibrator.load(path))
    from edgecal.runtime.inference.ensemble import VERSION, EnsembleInfo

    info = decode_versioned(
        read_text(path, "ensemble"), EnsembleInfo, "ensemble", VERSION, f"The file {path}"
    )
    return Inspection(path, "ensemble", calibrator=info.calibrator, members=tuple(info.models))


def _threshold_text(value: float) -> str:
    return f"{value:.3f}" if value <= 1 else "never passes"


def _rows(data: dict[str, Any], prefix: str = "") -> Iterator[list[str]]:
    for key, value in data.items():
        name = prefix + _PLAIN_WORDS.get(key, key.replace("_", " "))
        if isinstance(value, dict) and value:
            yield from _rows(value, f"{name}: ")
        else:
            yield [name, _text(value)]


def _text(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | tuple) and value:
        more = f" and {len(value) - _MOST_NAMES} more" if len(value) > _MOST_NAMES else ""
        return ", ".join(map(str, value[:_MOST_NAMES])) + more
    return "none" if value in (None, [], (), {}) else str(value)
