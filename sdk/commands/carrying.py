"""Carrying a calibrator to another list of prompts."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from typing_extensions import Unpack

from edgecal.runtime.adaptation.drift import LEAST_FRAMES
from edgecal.runtime.calibration.calibrator import Calibrator, load_calibrator
from edgecal.runtime.common import defaults, kinds
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.keywords import check_keywords, pick_options
from edgecal.runtime.common.outputs import Outputs
from edgecal.runtime.common.reports import Block
from edgecal.runtime.detector import Detector
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import Identity, is_padding, name_key
from edgecal.runtime.formats.run import Run, RunInfo, Survivors
from edgecal.runtime.frames.sources import Source
from edgecal.sdk.commands.collection import collect
from edgecal.sdk.commands.fitting import Fit, FitOptions, fit_run, render_fit
from edgecal.sdk.datasets import open_frames
from edgecal.sdk.datasets.options import LabelKeywords, LabelOptions
from edgecal.sdk.labelcheck import check_labels
from edgecal.sdk.labelcheck.options import CheckKeywords, CheckOptions
from edgecal.sdk.methods import CARRY_FRAMES, METHODS
from edgecal.sdk.methods.score_move import USE_LABELS, MeasuredMove, measure_move, select_rows
from edgecal.sdk.reports.drift import check_drift, reference_for
from edgecal.sdk.reports.verdict import some_of
from edgecal.sdk.runs.collecting import observe_in_parts
from edgecal.sdk.runs.joining import join_runs
from edgecal.sdk.scoring.metrics import WORKING_SCORE
from edgecal.sdk.scoring.scenes import scene_index

if TYPE_CHECKING:
    from edgecal.runtime.prompts.switching import AnyPrompts

_PROMISES_END = (
    "The old calibrator's promises do not carry over. 'edgecal fit' can earn them again, on labels."
)
_NO_ALARM = (
    "The new calibrator has no drift alarm. It keeps one only when carried on at least "
    f"{LEAST_FRAMES} distinct frames that look like the calibration data."
)


class CarryKeywords(LabelKeywords, CheckKeywords):
    pass


@dataclass(frozen=True)
class Carried:
    """A calibrator for the new prompts, and what it rests on."""

    calibrator: Calibrator
    kept: tuple[str, ...]
    """The prompts that are in both lists."""
    move: MeasuredMove | None = None
    """None after a refit, and where no prompt was kept."""
    refit: Fit | None = None
    notes: tuple[str, ...] = ()
    output: str | None = None

    @property
    def data(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "output": self.output,
            "kept": list(self.kept),
            "estimated": list(self.calibrator.estimated_classes),
            "move": None if self.move is None else asdict(self.move),
            "refit": None if self.refit is None else self.refit.data,
            "notes": list(self.notes),
        }


def carry(
    model: PathLike,
    source: PathLike,
    output: PathLike | None = None,
    *,
    prompts: "AnyPrompts | None" = None,
    to: PathLike | None = None,
    calibrator: PathLike | Calibrator | None = None,
    refit: bool = False,
    limit: int | None = None,
    backend: str | None = None,
    threads: int | None = None,
    overwrite: bool = False,
    **options: Unpack[CarryKeywords],
) -> Carried:
    """Carry a calibrator to other prompts, correcting for how the scores move with them.

    Kept prompts keep their curves. New ones get the shared curve and are marked as estimated. No
    promise of a precision or recall carries over.

    Args:
        model: The exported model or engine that the calibrator belongs to.
        source: Images or a video, which need no labels. For `refit`, a labelled data set.
        output: Where to save the new calibrator, if anywhere.
        prompts: The new prompts, for a model that was exported with `max_prompts`.
        to: Another export of the same detector, which has the new prompts or takes `prompts`.
        calibrator: The one to carry, if not the model's own.
        refit: Fit afresh on the labels of `source`, with the calibrator's method and IoU.
        limit: Use only this many frames. By default 300, and all for `refit`.
        backend: What runs the models; by default the files decide.
        threads: CPU threads; by default all cores.
        overwrite: Whether `output` may replace a file that is not an earlier calibrator.
        **options: The fields of `LabelOptions` and `CheckOptions`.

    Returns:
        The new calibrator, with the measured move or the refit's report.

    Raises:
        EdgecalError: There is no calibrator, the models differ by more than their prompts, the frames
            show too few of the kept classes, or a file cannot be read or written.
    """
    check_keywords("carry", options, CarryKeywords)
    if prompts is None and to is None:
        raise EdgecalError("Name the new prompts with --prompts, or an export that has them with --to.")
    for name in ("class_map", *CheckKeywords.__annotations__):
        if options.get(name) is not None and not refit:
            raise EdgecalError(
                f"--{name.replace('_', '-')} is about labels, which only --refit uses. Add that."
            )
    outputs = Outputs([model, source, to, prompts, calibrator], overwrite)
    file = None if output is None else outputs.claim(output, kinds.CALIBRATOR)
    label_options = pick_options(LabelOptions, options)
    frames, dataset = open_frames(source, label_options, need_labels=refit)
    if frames.live:
        raise EdgecalError(
            f"{frames.name} is live, but both lists of prompts must see the same frames. Record a clip first."
        )
    if refit and dataset is None:
        raise EdgecalError(f"--refit needs labels, and {source} has none. Leave it out to measure the move.")
    outputs.protect(frames.files if dataset is None else dataset.files)

    def observed(detector: Detector) -> Run:
        # Opened again for each model, since a video plays only once.
        again = open_frames(dataset or source, label_options, need_labels=False)[0]
        return _unlabelled_run(detector, again, limit or CARRY_FRAMES)

    with (
        Detector(model, backend=backend, threads=threads, monitor=False) as before,
        Detector(to or model, prompts=prompts, backend=backend, threads=threads, monitor=False) as after,
    ):
        outputs.protect([*before.files, *after.files])
        known = _calibrator_of(before, calibrator)
        if refit and dataset is not None:
            run = collect(after, dataset, limit=limit, class_map=label_options.class_map)
            checks = pick_options(CheckOptions, options)
            carried = _refitted(
                known, check_labels(run, checks, dataset=dataset, outputs=outputs, beside=output)
            )
        else:
            _refuse_other_changes(before.spec.identity, after.spec.identity)
            carried = carry_by_runs(known, observed(before), observed(after))
    if any(stored.guaranteed for stored in known.thresholds.values()):
        carried = replace(carried, notes=(*carried.notes, _PROMISES_END))
    if file is None:
        return carried
    carried.calibrator.save(file)
    return replace(carried, output=str(file))


def carry_by_runs(calibrator: Calibrator, old: Run, new: Run) -> Carried:
    """`old` and `new` are runs on the same frames, with the calibrator's prompts and with the new ones."""
    names, kept = new.info.class_names, _kept(calibrator, new.info.class_names)
    carried = calibrator.for_classes(names).without_promises("the prompts have changed")
    if not all(carried.tables.context.keys() <= run.survivors.context.keys() for run in (old, new)):
        raise EdgecalError(
            "One of the models lacks context features that the calibrator uses. Export it again."
        )
    measured, note = None, "No prompt was kept, so nothing shows how the scores moved."
    if kept:
        move, measured = measure_move(carried.tables, _in_classes(old, names), new.survivors, len(names))
        carried = msgspec.structs.replace(
            carried,
            tables=move.undone_in(carried.tables),
            results_tables=carried.results_tables and move.undone_in(carried.results_tables),
            portable_tables=carried.portable_tables and move.undone_in(carried.portable_tables),
        )
        note = f"Carried over from other prompts, and corrected on {len(new.image_names)} unlabelled frames."
    # These frames can stand for the calibration data only if the old prompts find them alike.
    like_calibration = check_drift(old, calibrator, ()).drifted is False
    carried = msgspec.structs.replace(
        carried,
        identity=calibrator.identity and new.info.identity,
        fit=calibrator.fit | {"notes": [note]},
        answers=None,
        reference=reference_for(new, scene_index(new)) if like_calibration else None,
    )
    lost_alarm = calibrator.reference is not None and carried.reference is None
    return Carried(carried, kept, measured, notes=(note, _NO_ALARM) if lost_alarm else (note,))


def render_carried(result: Carried) -> Iterator[Block]:
    if result.refit is not None:
        yield from render_fit(result.refit)
    yield f"Kept prompts: {some_of(result.kept) or 'none'}."
    if move := result.move:
        yield (
            f"With the new prompts, the confidences of {move.boxes} boxes above {WORKING_SCORE} moved by "
            f"{move.uncorrected:.1f} points on average. After the correction, {move.corrected:.1f} are left."
        )
    if estimated := result.calibrator.estimated_classes:
        yield (
            f"Estimated from the curve that all classes share: {some_of(estimated)}. "
            "A few answers in 'edgecal review' give each a curve of its own."
        )
    yield from result.notes
    if result.output:
        yield f"Wrote {result.output}."


def _calibrator_of(detector: Detector, given: PathLike | Calibrator | None) -> Calibrator:
    if given is not None:
        return load_calibrator(given).bound_to(detector.spec.identity)
    if detector.calibrator is None:
        raise EdgecalError("The model holds no calibrator to carry over. Name one with --calibrator.")
    return detector.calibrator


def _refuse_other_changes(old: Identity, new: Identity) -> None:
    """The weights' hash covers any prompts that are built in, so only the boxes can vouch for the weights."""
    as_old = {name: getattr(old, name) for name in ("vocabulary", "weights", "int8_ranges")}
    if differences := old.differences(msgspec.structs.replace(new, **as_old)):
        raise EdgecalError(
            f"The two models differ in more than their prompts ({'; '.join(differences)}). {USE_LABELS}"
        )


def _refitted(calibrator: Calibrator, run: Run) -> Carried:
    method = calibrator.method if calibrator.method in METHODS else defaults.METHOD
    fitted = fit_run(run, FitOptions(method=method, correct=calibrator.correct))
    return Carried(fitted.calibrator, _kept(calibrator, run.info.class_names), refit=fitted)


def _kept(calibrator: Calibrator, names: tuple[str, ...]) -> tuple[str, ...]:
    known = set(map(name_key, calibrator.class_names))
    return tuple(name for name in names if name_key(name) in known and not is_padding(name))


def _unlabelled_run(detector: Detector, frames: Source, limit: int) -> Run:
    info = RunInfo(class_names=detector.class_names, identity=detector.spec.identity, source=frames.name)
    total = min(frames.count or limit, limit)
    return join_runs(list(observe_in_parts(detector, islice(frames, limit), info, total)))


def _in_classes(run: Run, names: tuple[str, ...]) -> Survivors:
    """The run's boxes of the classes among `names`, and numbered by them."""
    places = {name_key(name): index for index, name in enumerate(names) if not is_padding(name)}
    class_id = np.array([places.get(name_key(name), -1) for name in run.info.class_names])[
        run.survivors.class_id
    ]
    return select_rows(replace(run.survivors, class_id=class_id), class_id >= 0)
