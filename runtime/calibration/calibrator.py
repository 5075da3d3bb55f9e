"""The calibrator file: tables, thresholds and the detector that they belong to."""

from typing import Any

import msgspec

from edgecal.runtime.calibration.tables import Tables
from edgecal.runtime.common import kinds
from edgecal.runtime.common.files import PathLike, decode_versioned, read_text
from edgecal.runtime.common.outputs import as_output
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import Identity, is_padding, name_key

VERSION = 1


class Thresholds(msgspec.Struct, frozen=True):
    """A stored operating point: one threshold on the calibrated score per class."""

    values: tuple[float, ...]
    description: str
    guaranteed: bool = False
    """Whether the description promises a precision or recall, which adapting would void."""


class DriftReference(msgspec.Struct, frozen=True):
    """The mean and covariance of `runtime.adaptation.statistics.TRAITS` over the calibration frames."""

    traits: tuple[str, ...]
    frames: int
    mean: tuple[float, ...]
    covariance: tuple[tuple[float, ...], ...]
    histogram: tuple[int, ...]
    """Of the candidate logits."""

    def __post_init__(self) -> None:
        lengths = {len(self.traits), len(self.mean), len(self.covariance), *map(len, self.covariance)}
        if len(lengths) != 1 or self.frames <= len(self.traits) + 4:
            raise ValueError("the drift reference needs one entry per trait, and more frames than traits")


class Calibrator(msgspec.Struct, frozen=True, kw_only=True):
    format: str = "edgecal.calibrator"
    version: int = VERSION
    method: str
    class_names: tuple[str, ...]
    identity: Identity | None = None
    """None for a fit from a results file, whose detector cannot be verified."""
    correct: str = msgspec.field(default="0.5", name="target")
    """What the confidence is the probability, or the expectation, of."""
    fit: dict[str, Any] = {}
    """How the fit went, for people to read. Nothing is computed from it."""
    thresholds: dict[str, Thresholds] = {}
    reference: DriftReference | None = None
    """Label-free statistics of the calibration frames, against which drift is measured."""
    tables: Tables
    results_tables: Tables | None = None
    """For `apply`, where `tables` use evidence that a results file does not hold."""

    def __post_init__(self) -> None:
        count = len(self.class_names)
        if any(not 0 <= index < count for index in self.tables.classes):
            raise ValueError(f"the tables name a class outside the {count} listed")
        for name, stored in self.thresholds.items():
            if len(stored.values) != count or not all(0 <= value <= 2 for value in stored.values):
                raise ValueError(f"the thresholds {name!r} need one value from 0 to 2 for each class")

    @classmethod
    def load(cls, path: PathLike) -> "Calibrator":
        text = read_text(path, "calibrator")
        return decode_versioned(text, cls, "calibrator", VERSION, f"The calibrator {path}")

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        as_output(path, kinds.CALIBRATOR, overwrite).write(msgspec.json.encode(self))

    def bound_to(self, identity: Identity) -> "Calibrator":
        """This calibrator in the detector's class order, or an error naming why it does not belong."""
        if self.identity is not None:
            if differences := identity.differences(self.identity):
                raise EdgecalError(
                    f"The calibrator was fitted for another detector ({'; '.join(differences)}). "
                    "Collect and fit again with this model."
                )
        else:
            prompts = {name_key(name) for name in identity.vocabulary}
            strangers = [n for n in self.class_names if name_key(n) not in prompts and not is_padding(n)]
            if strangers:
                raise EdgecalError(
                    f"The calibrator was fitted for another vocabulary: the model lacks {len(strangers)} "
                    f"of its classes, such as {strangers[0]!r}. Collect and fit again with this model."
                )
        return self.for_classes(identity.vocabulary)

    def for_classes(self, names: tuple[str, ...]) -> "Calibrator":
        """Reorder by name. A class that the fit never saw gets the shared surface."""
        if names == self.class_names:
            return self
        known = {name_key(name): index for index, name in enumerate(self.class_names)}
        sources = [known.get(name_key(name), -1) for name in names]

        def reordered(tables: Tables) -> Tables:
            classes = {new: tables.classes[old] for new, old in enumerate(sources) if old in tables.classes}
            return msgspec.structs.replace(tables, classes=classes)

        thresholds = {}
        for key, stored in self.thresholds.items():
            # A guarantee says nothing of an unseen class, so it takes the middle threshold.
            values = (*stored.values, sorted(stored.values)[len(stored.values) // 2])
            thresholds[key] = msgspec.structs.replace(stored, values=tuple(values[old] for old in sources))
        return msgspec.structs.replace(
            self,
            class_names=names,
            tables=reordered(self.tables),
            results_tables=self.results_tables and reordered(self.results_tables),
            thresholds=thresholds,
        )


def load_calibrator(calibrator: PathLike | Calibrator) -> Calibrator:
    return calibrator if isinstance(calibrator, Calibrator) else Calibrator.load(calibrator)
