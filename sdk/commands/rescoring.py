"""`apply`: new scores for a COCO results file."""

import numpy as np

from edgecal.runtime.calibration.calibrator import Calibrator, load_calibrator
from edgecal.runtime.common.files import PathLike, check_output
from edgecal.runtime.common.reports import Report
from edgecal.sdk.runs.results import read_results, write_rescored
from edgecal.sdk.scoring.binding import tables_for
from edgecal.sdk.scoring.validation import calibrated_scores


def apply(
    calibrator: PathLike | Calibrator, detections: PathLike, labels: PathLike, output: PathLike
) -> Report:
    """Rescore a COCO results file, keeping every row. Of `labels` it uses only names and image sizes."""
    check_output(output, detections, labels, None if isinstance(calibrator, Calibrator) else calibrator)
    loaded, results = load_calibrator(calibrator), read_results(detections, labels)
    notes: list[str] = []
    scores = np.empty(len(results.rows))
    scores[results.rows] = calibrated_scores(tables_for(loaded, results.run, notes), results.run.survivors)
    write_rescored(detections, scores.round(9), output)
    data = {"output": str(output), "detections": len(scores), "notes": notes}
    return Report(data, [f"Wrote {len(scores)} detections to {output}.", *notes])
