"""What the category ids of a results file stand for."""

from collections.abc import Sequence

import numpy as np

from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import name_key
from edgecal.runtime.formats.run import Survivors
from edgecal.sdk.choices import RESULTS_IDS
from edgecal.sdk.datasets.dataset import Dataset, Id, id_key
from edgecal.sdk.labelcheck.evidence import Evidence
from edgecal.sdk.labelcheck.misreadings import FEW_PAIRS, clearly_better

_COCO_GAPS = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
_COCO_IDS = [id_ for id_ in range(1, 91) if id_ not in _COCO_GAPS]


def classes_of(categories: Sequence[Id], numbering: str, dataset: Dataset) -> np.ndarray:
    """The data set's class for each category id under one of RESULTS_IDS, or -1."""
    ids = [id_key(id_) for id_ in dataset.class_ids]
    by_id = {id_: number for number, id_ in enumerate(ids)}
    in_order = (
        sorted(by_id.values(), key=ids.__getitem__)
        if dataset.has_ids and _are_numbers(ids)
        else range(len(ids))
    )
    first = int(numbering.endswith("+1"))
    table: dict[Id, int]
    if numbering == "labels":
        table = by_id
    elif numbering == "coco":
        table = dict(zip(_COCO_IDS, in_order, strict=True)) if len(ids) == len(_COCO_IDS) else {}
    elif numbering.startswith("coco-index"):
        table = {place: by_id.get(id_, -1) for place, id_ in enumerate(_COCO_IDS, first)}
    else:
        table = dict(enumerate(in_order, first))
    # Some tools write a class's name for its id, which no numbering changes.
    by_name = {name_key(name): number for number, name in enumerate(dataset.class_names)}
    named = [by_name.get(name_key(id_), -1) if isinstance(id_, str) else -1 for id_ in categories]
    return np.array([table.get(id_, other) for id_, other in zip(categories, named, strict=True)], np.int32)


def choose_numbering(
    found: Survivors,
    categories: Sequence[Id],
    dataset: Dataset,
    given: str | None,
    likely: str,
    files: str,
    notes: list[str],
) -> str:
    """The numbering to read by. `found` has indices into `categories` for its classes.

    Labels that have ids of their own leave the user to confirm another numbering. Others have
    nothing to go by but the boxes.
    """
    numbering = given or likely
    everything = np.ones(len(found), bool)
    labelled, seen = Evidence.of(
        found, dataset.labels, len(dataset.image_names), everything, FEW_PAIRS
    ).seen_as()
    agrees = {name: classes_of(categories, name, dataset)[seen] == labelled for name in RESULTS_IDS}
    best = max(agrees, key=lambda name: agrees[name].sum())
    if clearly_better(agrees[best] & ~agrees[numbering], agrees[numbering] & ~agrees[best]):
        if given is not None or dataset.has_ids:
            raise EdgecalError(
                f"{files} number their classes differently. Taking category_id as {RESULTS_IDS[numbering]}, "
                f"{agrees[numbering].sum()} of {len(seen)} detected objects get their labelled class; "
                f"taking it as {RESULTS_IDS[best]}, {agrees[best].sum()} do. Add --results-ids {best}."
            )
        numbering = best
    elif given is None and 0 in categories and classes_of([0], numbering, dataset)[0] < 0:
        raise EdgecalError(
            f"{files} number their classes differently: there are detections of category id 0, "
            "which the labels "
            "do not list. If category_id is a class's place in the labels' list, add --results-ids index."
        )
    if given is None and numbering != "labels":
        notes.append(f"Took category_id as {RESULTS_IDS[numbering]} (see --results-ids).")
    return numbering


def _are_numbers(ids: Sequence[Id]) -> bool:
    return all(isinstance(id_, int) for id_ in ids)
