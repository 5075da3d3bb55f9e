"""Each kind of result of `fit` and `evaluate`, as blocks for the terminal or as an HTML page."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.reports import Block
from edgecal.sdk.reports.drift import DriftCheck, drift_verdict
from edgecal.sdk.reports.evaluation import Evaluation
from edgecal.sdk.reports.text import evaluation_blocks

if TYPE_CHECKING:
    from edgecal.sdk.reviewing.report import AnswersReport

Findings: TypeAlias = "Evaluation | AnswersReport | DriftCheck"
"""From boxed labels, from yes-or-no answers, and from neither."""


def render_findings(result: Findings, details: bool = False) -> list[Block]:
    """The verdict and a short table. `details` adds the specialist metrics and each class."""
    if isinstance(result, Evaluation):
        return list(evaluation_blocks(result, details))
    if isinstance(result, DriftCheck):
        return [*drift_verdict(result), *result.notes]
    from edgecal.sdk.reviewing.report import render_answers

    return list(render_answers(result))


def write_report(path: PathLike, result: Findings, notes: Sequence[str] = ()) -> None:
    """The HTML page, with `notes` added to the result's own. Only this loads matplotlib."""
    if isinstance(result, Evaluation):
        from edgecal.sdk.reports.html_report import write_evaluation

        write_evaluation(path, result, notes)
    elif isinstance(result, DriftCheck):
        from edgecal.sdk.reports.page import Callout, write_page

        write_page(path, f"Drift of {result.source}", [Callout(drift_verdict(result)), *result.notes, *notes])
    else:
        from edgecal.sdk.reviewing.report import write_answers_html

        write_answers_html(path, result, notes)
