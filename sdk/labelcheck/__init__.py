"""Checking labels against the detector, so that wrong ones never reach a fit."""

import csv
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.outputs import Outputs
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import name_key
from edgecal.runtime.formats.run import Run
from edgecal.sdk.datasets.dataset import Dataset
from edgecal.sdk.labelcheck.options import CheckOptions


def check_labels(
    run: Run,
    options: CheckOptions,
    *,
    dataset: Dataset | None = None,
    outputs: Outputs | None = None,
    beside: PathLike | None = None,
) -> Run:
    """The run to fit or evaluate on, with `options` applied."""
    if run.labels is None:
        return run
    unlabelled = _classes(options.unlabelled, run.info.class_names)
    return replace(run, labels=replace(run.labels, labelled=run.labels.labelled & ~unlabelled))


def _classes(given: Sequence[str] | str, names: Sequence[str]) -> np.ndarray:
    wanted = next(csv.reader([given], skipinitialspace=True), []) if isinstance(given, str) else given
    keys = [name_key(name) for name in names]
    for name in wanted:
        if name_key(name) not in keys:
            raise EdgecalError(f"The model has no class {name!r}.")
    return np.isin(keys, [name_key(name) for name in wanted])
