"""`apply`: new scores for a COCO results file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import Unpack

from edgecal.runtime.calibration.calibrator import Calibrator, load_calibrator
from edgecal.runtime.calibration.tables import Tables
from edgecal.runtime.common import kinds
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.keywords import check_keywords
from edgecal.runtime.common.outputs import Outputs
from edgecal.runtime.common.reports import Block
from edgecal.runtime.formats.run import Survivors
from edgecal.sdk.datasets.options import LabelKeywords, LabelOptions
from edgecal.sdk.labelcheck.misreadings import refuse_misread_results
from edgecal.sdk.runs.results import read_results
from edgecal.sdk.runs.results_file import ResultsFile
from edgecal.sdk.scoring.binding import tables_for
from edgecal.sdk.scoring.parallel import side_by_side
from edgecal.sdk.scoring.validation import calibrated_scores

_SCORE_DECIMALS = 9
_ROWS_PER_TASK = 200_000


@dataclass(frozen=True)
class Rescored:
    """What `apply` wrote."""

    output: Path
    detections: int
    """How many rows the file has."""
    notes: tuple[str, ...]

    @property
    def data(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {"output": str(self.output), "detections": self.detections, "notes": list(self.notes)}


def render_rescored(result: Rescored) -> list[Block]:
    return [f"Wrote {result.detections} detections to {result.output}.", *result.notes]


def apply(
    calibrator: PathLike | Calibrator,
    detections: PathLike,
    labels: PathLike,
    output: PathLike,
    *,
    overwrite: bool = False,
    **options: Unpack[LabelKeywords],
) -> Rescored:
    """Copy a COCO results file with calibrated scores, keeping every row and every other field.

    Args:
        calibrator: A calibrator, or its file.
        detections: The results file.
        labels: A data set that gives the class names and image sizes. It needs no boxes. Any that it
            has serve only to notice a results file whose boxes or ids are not what they seem.
        output: Where to write the copy.
        overwrite: Whether the output may replace a file that is not an earlier results file.
        **options: How to read the labels and the results, as in `LabelOptions`.

    Returns:
        The output's path, its number of rows, and notes.

    Raises:
        EdgecalError: A file cannot be read or written, the files do not belong together, or a row
            is on an image that the labels do not list.
    """
    check_keywords("apply", options, LabelKeywords)
    label_options = LabelOptions(**options)
    outputs = Outputs([calibrator, detections, labels, label_options.class_map], overwrite)
    rescored = outputs.claim(output, kinds.RESULTS)
    loaded, file = load_calibrator(calibrator), ResultsFile(detections)
    features = {
        name for tables in (loaded.tables, loaded.results_tables) if tables for name in tables.context
    }
    results = read_results(file, labels, label_options, features=features, every_row=True)
    outputs.protect(results.dataset.files)
    refuse_misread_results(results.run)
    notes = list(results.notes)
    scores = np.empty(len(file))
    scores[results.rows] = _scores(tables_for(loaded, results.run, notes), results.run.survivors)
    del results
    file.write_with(scores.round(_SCORE_DECIMALS), rescored)
    return Rescored(rescored.path, len(scores), tuple(notes))


def _scores(tables: Tables, found: Survivors) -> np.ndarray:
    pieces = [slice(first, first + _ROWS_PER_TASK) for first in range(0, len(found), _ROWS_PER_TASK)]
    return np.concatenate(
        side_by_side(lambda rows: calibrated_scores(tables, found, rows), pieces, _ROWS_PER_TASK)
    )
