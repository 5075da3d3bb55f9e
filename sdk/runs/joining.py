"""Cutting runs apart and joining them."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from edgecal.runtime.common.files import PathLike
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.run import Answers, Labels, Run, Survivors

Runs = Run | PathLike | Sequence[Run | PathLike]
_PER_IMAGE = ("image_names", "image_sizes", "logits", "logit_counts", "appearance", "thumbnails")


def load_runs(runs: Runs) -> list[Run]:
    return [run if isinstance(run, Run) else Run.load(run) for run in _listed(runs)]


def paths_among(runs: Runs) -> list[PathLike]:
    return [run for run in _listed(runs) if not isinstance(run, Run)]


def _listed(runs: Runs) -> Sequence[Run | PathLike]:
    return [runs] if isinstance(runs, Run | str | os.PathLike) else runs


def select_images(run: Run, chosen: np.ndarray) -> Run:
    """The run on the images where the mask `chosen` holds, renumbered in order."""
    number = (np.cumsum(chosen) - 1).astype(np.int32)
    found, rows = run.survivors, chosen[run.survivors.image]
    survivors = Survivors(
        number[found.image[rows]],
        found.class_id[rows],
        found.xyxy[rows],
        found.logit[rows],
        found.size[rows],
        {name: column[rows] for name, column in found.context.items()},
    )
    run = replace(
        run, image_names=run.image_names[chosen], image_sizes=run.image_sizes[chosen], survivors=survivors
    )
    if run.logits is not None and run.logit_counts is not None and run.appearance is not None:
        logits = run.logits[np.repeat(chosen, run.logit_counts)]
        run = replace(
            run, logits=logits, logit_counts=run.logit_counts[chosen], appearance=run.appearance[chosen]
        )
    if run.thumbnails is not None:
        run = replace(run, thumbnails=run.thumbnails[chosen])
    return replace(run, labels=run.labels and select_labels(run.labels, chosen))


def select_labels(labels: Labels, chosen: np.ndarray) -> Labels:
    number = (np.cumsum(chosen) - 1).astype(np.int32)

    def pairs(table: np.ndarray) -> np.ndarray:
        return np.column_stack([number[table[:, 0]], table[:, 1]])[chosen[table[:, 0]]]

    rows, answers = chosen[labels.image], labels.answers
    if answers is not None:
        answers = replace(answers, image=number[answers.image])[chosen[answers.image]]
    return Labels(
        number[labels.image[rows]],
        labels.class_id[rows],
        labels.xyxy[rows],
        labels.crowd[rows],
        labels.labelled,
        None if labels.checked is None else pairs(labels.checked),
        pairs(labels.partial),
        answers,
    )


def split_answers(run: Run) -> tuple[Run | None, Run]:
    """A run with answers as two: its images with drawn boxes, if it has any, and the reviewed footage."""
    assert run.labels is not None and run.labels.checked is not None
    has_boxes = np.isin(np.arange(len(run.image_names)), np.r_[run.labels.checked[:, 0], run.labels.image])
    if not has_boxes.any():
        return None, run
    boxed = select_images(run, has_boxes)
    assert boxed.labels is not None
    return replace(boxed, labels=replace(boxed.labels, answers=None)), select_images(run, ~has_boxes)


def merge_runs(runs: Sequence[Run]) -> Run:
    """Join shards, or runs on different data sets. Runs that do not belong together are refused."""
    if not runs:
        raise EdgecalError("Expected at least one run, or --detections with --labels.")
    first = runs[0].info
    shards: dict[str, list[tuple[int, int]]] = {}
    seen: set[tuple[str, bytes]] = set()
    for run in runs:
        info = run.info
        check_same_detector(runs[0], run)
        if (run.labels is None) != (runs[0].labels is None):
            raise EdgecalError(
                f"Of the runs on {first.source} and {info.source}, only one has labels or answers. "
                "Leave the other out."
            )
        shards.setdefault(info.dataset, []).append(info.shard)
        # A name alone may recur in another data set; with the same appearance it is the same picture.
        looks = run.image_sizes if run.appearance is None else run.appearance
        keys = set(zip(run.image_names.tolist(), map(bytes, looks), strict=True)) if len(runs) > 1 else set()
        if repeated := keys & seen:
            raise EdgecalError(
                f"The image {min(repeated)[0]!r} is in two of the runs, and would count twice. "
                "Collect each image once."
            )
        seen |= keys
    for parts in shards.values():
        total = parts[0][1]
        if len(runs) > 1 and sorted(parts) != [(number, total) for number in range(1, total + 1)]:
            raise EdgecalError(
                f"Expected shards 1 to {total} of one data set, each once; got "
                f"{', '.join(f'{number}/{count}' for number, count in sorted(parts))}."
            )
    return (
        runs[0] if len(runs) == 1 else join_runs(sorted(runs, key=lambda r: (r.info.dataset, r.info.shard)))
    )


def check_same_detector(first: Run, second: Run) -> None:
    ours, theirs = first.info, second.info
    differences = ours.identity.differences(theirs.identity) if ours.identity and theirs.identity else []
    if differences or (ours.class_names, ours.identity) != (theirs.class_names, theirs.identity):
        raise EdgecalError(
            f"The runs on {ours.source} and {theirs.source} come from different detectors "
            f"({'; '.join(differences) or 'class names or origin'}). Collect both with one model."
        )


def join_runs(runs: Sequence[Run]) -> Run:
    """The runs end to end, unchecked."""
    firsts = np.cumsum([0, *(len(run.image_names) for run in runs[:-1])]).astype(np.int32)
    found = [run.survivors for run in runs]
    features = [name for name in found[0].context if all(name in part.context for part in found)]
    survivors = Survivors(
        image=_renumbered(found, firsts),
        **_columns(found, ("class_id", "xyxy", "logit", "size")),
        context={name: np.concatenate([part.context[name] for part in found]) for name in features},
    )
    info = msgspec.structs.replace(
        runs[0].info,
        source=", ".join(dict.fromkeys(run.info.source for run in runs)),
        shard=(1, 1),
        messages=tuple(dict.fromkeys(message for run in runs for message in run.info.messages)),
        calibrator=next((run.info.calibrator for run in runs if run.info.calibrator), None),
    )
    in_all = [name for name in _PER_IMAGE if all(getattr(run, name) is not None for run in runs)]
    return Run(info=info, survivors=survivors, labels=_join_labels(runs, firsts), **_columns(runs, in_all))


def _columns(parts: Sequence[object], names: Sequence[str]) -> dict[str, Any]:
    return {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}


def _renumbered(parts: Sequence[Survivors | Labels | Answers], firsts: Iterable[int]) -> np.ndarray:
    return np.concatenate([part.image + first for part, first in zip(parts, firsts, strict=True)])


def _join_labels(runs: Sequence[Run], firsts: np.ndarray) -> Labels | None:
    parts = [run.labels for run in runs if run.labels is not None]
    if len(parts) < len(runs):
        return None

    def pairs(tables: Sequence[np.ndarray]) -> np.ndarray:
        return np.vstack(
            [x + np.array([first, 0], np.int32) for x, first in zip(tables, firsts, strict=True)]
        )

    uniform = all(part.checked is None and (part.labelled == parts[0].labelled).all() for part in parts)
    return Labels(
        image=_renumbered(parts, firsts),
        **_columns(parts, ("class_id", "xyxy", "crowd")),
        labelled=np.any([part.labelled for part in parts], axis=0),
        checked=None if uniform else pairs(list(map(_checked_pairs, parts, runs))),
        partial=pairs([part.partial for part in parts]),
        answers=_join_answers(parts, firsts),
    )


def _join_answers(labels: Sequence[Labels], firsts: np.ndarray) -> Answers | None:
    parts = [part.answers for part in labels if part.answers is not None]
    if not parts:
        return None
    return Answers(
        image=_renumbered(parts, firsts[[part.answers is not None for part in labels]]),
        **_columns(parts, ("class_id", "box", "overlap", "answer", "weight", "detector")),
        eligible=np.any([part.eligible for part in parts], axis=0),
    )


def _checked_pairs(labels: Labels, run: Run) -> np.ndarray:
    """A class that one data set labels and another does not counts only on the first one's images."""
    if labels.checked is not None:
        return labels.checked
    pairs = np.unique(np.column_stack([run.survivors.image, run.survivors.class_id]), axis=0)
    return pairs[labels.labelled[pairs[:, 1]]]
