"""The calibrator file: tables, thresholds and the detector that they belong to."""

from collections.abc import Iterable
from typing import Any, Literal

import msgspec
from msgspec.structs import force_setattr, replace

from edgecal.runtime.calibration.promises import Thresholds as Thresholds
from edgecal.runtime.calibration.tables import CROSS_CLASS_FEATURES, Tables
from edgecal.runtime.common import kinds
from edgecal.runtime.common.files import PathLike, decode_versioned, read_text
from edgecal.runtime.common.outputs import as_output
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import Identity, is_padding, name_key

VERSION = 1
UNVERIFIED = (
    "The calibrator is unverified: it came from a results file, which does not say what detector "
    "made it, so only its class names were checked."
)

Basis = Literal["labels", "answers", "estimated"]
"""What a class's scores rest on: its boxed labels, yes-or-no answers about it, or only other classes."""


class FittedOn(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Which images the tables have seen, so that figures measured on them can be marked."""

    dataset: str = ""
    """The hash of the whole data set. It is all that the first release recorded."""
    image_keys: bytes = b""
    """64-bit hashes of the images, end to end. No name or picture can be read from it."""

    def __post_init__(self) -> None:
        if len(self.image_keys) % 8:
            raise ValueError("the image keys must be 8 bytes each")


class AnswersUsed(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The yes-or-no answers that the tables hold already, so that a refit never counts one twice."""

    keys: bytes
    """A 64-bit hash of each answer, end to end."""
    start: Tables | None = None
    """The tables before those answers."""


class DriftReference(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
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


class Calibrator(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The correction for one detector's scores, as `edgecal fit` writes it."""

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
    fitted_on: FittedOn = FittedOn()
    answers: AnswersUsed | None = None
    basis: tuple[Basis, ...] = ()
    """One per class. Where it is not given, it is read off the tables."""
    thresholds: dict[str, Thresholds] = {}
    reference: DriftReference | None = None
    """Label-free statistics of the calibration frames, against which drift is measured."""
    tables: Tables
    results_tables: Tables | None = None
    """For `apply`, where `tables` use evidence that a results file does not hold."""
    portable_tables: Tables | None = None
    """For another list of prompts, where `tables` use evidence from other classes' boxes."""

    def __post_init__(self) -> None:
        count = len(self.class_names)
        for tables in filter(None, (self.tables, self.results_tables, self.portable_tables)):
            if any(not 0 <= index < count for index in tables.classes):
                raise ValueError(f"the tables name a class outside the {count} listed")
        for name, stored in self.thresholds.items():
            if len(stored.values) != count or not all(0 <= value <= 2 for value in stored.values):
                raise ValueError(f"the thresholds {name!r} need one value from 0 to 2 for each class")
        if not self.basis:
            # Tables without one surface of a class's own do not show which classes had labels.
            own = self.tables.classes or range(count)
            force_setattr(self, "basis", tuple("labels" if i in own else "estimated" for i in range(count)))
        if len(self.basis) != count:
            raise ValueError(f"the basis needs one entry for each of the {count} classes")
        if not self.fitted_on.dataset and isinstance(dataset := self.fit.get("dataset"), str):
            # Where the first release kept it.
            force_setattr(self, "fitted_on", replace(self.fitted_on, dataset=dataset))

    @property
    def estimated_classes(self) -> tuple[str, ...]:
        """The classes that had neither labels nor answers. Padding prompts are left out."""
        pairs = zip(self.class_names, self.basis, strict=True)
        return tuple(name for name, basis in pairs if basis == "estimated" and not is_padding(name))

    @classmethod
    def load(cls, path: PathLike) -> "Calibrator":
        """Read a calibrator file.

        Args:
            path: A file that `save` or `edgecal fit` wrote.

        Returns:
            The calibrator.

        Raises:
            EdgecalError: The file is unreadable, from a newer release, or has an unknown key.
        """
        text = read_text(path, "calibrator")
        return decode_versioned(text, cls, "calibrator", VERSION, f"The calibrator {path}")

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the calibrator as JSON.

        Args:
            path: The file to write.
            overwrite: Whether it may replace a file that is not a calibrator.

        Raises:
            EdgecalError: The file cannot be written, or is in the way.
        """
        as_output(path, kinds.CALIBRATOR, overwrite).write(msgspec.json.encode(self))

    def bound_to(self, identity: Identity) -> "Calibrator":
        """This calibrator in a detector's class order.

        Args:
            identity: The detector's.

        Returns:
            The calibrator, with the classes that it lacks marked as estimated.

        Raises:
            EdgecalError: It was fitted for another detector. The message names the difference.
        """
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
        return self.relisted(identity.vocabulary)

    def for_classes(self, names: tuple[str, ...], *, scores_unchanged: bool = False) -> "Calibrator":
        """For another list of prompts. A new one gets the shared surface, marked as estimated.

        Adding or dropping a prompt moves the features that look at other classes' boxes, and may move
        the raw scores, so it ends every promise. With `scores_unchanged`, and tables without such
        features, a promise stays if all of the classes that earned it do.

        Args:
            names: The new prompts, in order.
            scores_unchanged: Whether each prompt's raw scores are independent of the other prompts.

        Returns:
            The calibrator for those prompts, with its identity unchanged.
        """
        moved = self.relisted(names)
        if _keys(names) == _keys(self.class_names):
            return moved
        # The drift reference counts detections, so other prompts would raise an alarm at once.
        moved = replace(moved, reference=None)
        if moved.portable_tables is not None:
            moved = replace(
                moved, tables=moved.portable_tables, portable_tables=None, results_tables=None, answers=None
            )
        if scores_unchanged and self.tables.context.keys().isdisjoint(CROSS_CLASS_FEATURES):
            return moved
        return moved.without_promises("the prompts have changed")

    def relisted(self, names: tuple[str, ...]) -> "Calibrator":
        """For the same detector and prompts under another list of classes, such as a results file's."""
        if names == self.class_names:
            return self
        known = {name_key(name): index for index, name in enumerate(self.class_names)}
        sources = [known.get(name_key(name), -1) for name in names]

        def reordered(tables: Tables) -> Tables:
            classes = {new: tables.classes[old] for new, old in enumerate(sources) if old in tables.classes}
            return replace(tables, classes=classes)

        def carried_over(stored: Thresholds) -> Thresholds:
            middle = sorted(stored.values)[len(stored.values) // 2]
            stored = replace(stored, values=tuple(stored.values[i] if i >= 0 else middle for i in sources))
            if _keys(names) == _keys(self.class_names):
                return stored
            return stored.for_kept_classes(names, "the classes have changed")

        answers = self.answers
        return replace(
            self,
            class_names=names,
            answers=answers and replace(answers, start=answers.start and reordered(answers.start)),
            basis=tuple(self.basis[old] if old >= 0 else "estimated" for old in sources),
            tables=reordered(self.tables),
            results_tables=self.results_tables and reordered(self.results_tables),
            portable_tables=self.portable_tables and reordered(self.portable_tables),
            thresholds={key: carried_over(stored) for key, stored in self.thresholds.items()},
        )

    def without_promises(self, reason: str) -> "Calibrator":
        """The same thresholds, promising nothing. `reason` completes "no longer a guarantee, since"."""
        return replace(self, thresholds={k: v.without_promises(reason) for k, v in self.thresholds.items()})

    def filter_warning(self, threshold: str, classes: Iterable[str]) -> str | None:
        """What to tell someone who uses the stored `threshold` and keeps only `classes`, if anything."""
        stored, kept = self.thresholds.get(threshold), _keys(classes)
        if stored is None or not stored.pooled:
            return None
        pools = [promise.classes for promise in stored.promises if promise.pooled] or [self.class_names]
        if all(_keys(pool) <= kept for pool in pools):
            return None
        return (
            f"The threshold {threshold!r} makes its promise for all classes pooled, so it does not hold "
            f"for the classes kept here. For a promise per class, fit with --want-{threshold} CLASS=GOAL."
        )


def _keys(names: Iterable[str]) -> set[str]:
    return {name_key(name) for name in names if not is_padding(name)}


def load_calibrator(calibrator: PathLike | Calibrator) -> Calibrator:
    return calibrator if isinstance(calibrator, Calibrator) else Calibrator.load(calibrator)
