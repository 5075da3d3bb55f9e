"""An evaluation as sentences and tables, which the terminal and the HTML report share."""

from collections.abc import Iterable, Iterator

from edgecal.runtime.common.reports import Block, Table
from edgecal.sdk.methods import RAW
from edgecal.sdk.reports.evaluation import Evaluation
from edgecal.sdk.reports.verdict import verdict
from edgecal.sdk.scoring.breakdown import ClassFigures, Counts, OperatingPoint, Reliability
from edgecal.sdk.scoring.metrics import TITLES, WORKING_SCORE

MAIN_METRICS = ("working_ece", "brier", "ap50", "map")
SPECIALIST_METRICS = tuple(metric for metric in TITLES if metric not in MAIN_METRICS)
_BY_METHOD = ("working_ece", "size_ece", "size_ece_floor", "ece", "brier", "ap50", "map")
_CHANGES_BY_METHOD = ("brier", "ap50", "map")


def evaluation_blocks(result: Evaluation, details: bool) -> Iterator[Block]:
    yield from verdict(result)
    yield ""
    yield main_table(result)
    if details:
        yield from (specialist_table(result), kinds_table(result), class_table(result))
    if details or result.threshold_given:
        yield from (threshold_table(result, point) for point in result.operating_points)
    if details and result.calibrator:
        yield method_summary(result)
    yield from result.notes
    if not details:
        yield "--details adds the specialist metrics, and figures for each class."


def method_summary(result: Evaluation) -> str:
    assert result.calibrator is not None
    tables = result.calibrator.tables
    context = f", with the context features {', '.join(tables.context)}" if tables.context else ""
    return f"Method: {result.calibrator.method}, temperature {tables.temperature:g}{context}."


def main_table(result: Evaluation) -> Table:
    if len(result.figures) > 2:
        return _method_table(result)
    return _metric_table(result, result.comparison.title, MAIN_METRICS)


def specialist_table(result: Evaluation) -> Table:
    return _metric_table(result, "Specialist metrics", SPECIALIST_METRICS)


def kinds_table(result: Evaluation) -> Table:
    rows = [[kind.capitalize(), *map(_claim, own.values())] for kind, own in result.kinds_of_box.items()]
    title = f"Boxes above {WORKING_SCORE} by size and crowding: mean confidence / share right (boxes)"
    return Table(title, ["Boxes", *_stages(result)], rows)


def class_table(result: Evaluation) -> Table:
    objects = "Objects" if result.scenes == result.images else "Distinct objects"
    rows = [[_marked(own), str(own.objects), *map(_claim, own.working.values())] for own in result.classes]
    title = f"Boxes above {WORKING_SCORE} by class: mean confidence / share right (boxes)"
    return Table(title, ["Class", objects, *_stages(result)], rows)


def threshold_table(result: Evaluation, point: OperatingPoint) -> Table:
    def row(name: str, counts: Counts, objects: int) -> list[str]:
        threshold = "" if counts.threshold is None else f"{counts.threshold:.3g}"
        return [name, str(objects), threshold, _share(counts.precision), _share(counts.recall)]

    rows = [row("All, pooled", point.overall, sum(own.objects for own in result.classes))]
    rows += [
        row(_marked(own), point.classes[own.name], own.objects)
        for own in result.classes
        if own.name in point.classes
    ]
    objects = "Objects" if result.scenes == result.images else "Distinct objects"
    title = f"At --threshold {point.name}"
    title += f": {point.description}" if point.description else ""
    return Table(title, ["Class", objects, "Threshold", "Precision", "Recall"], rows)


def _stages(result: Evaluation) -> list[str]:
    return ["Before", "After"] if result.after else ["Raw"]


def _metric_table(result: Evaluation, title: str, metrics: Iterable[str]) -> Table:
    rows = []
    for metric in metrics:
        row = [TITLES[metric], result.figures[RAW][metric].text(metric)]
        if result.after:
            row.append(result.figures[result.after][metric].text(metric))
            row.append(result.changes[result.after][metric].text(metric, signed=True))
        rows.append(row)
    change = ["Change"] if result.after else []
    return Table(title, ["% ± 95% interval", *_stages(result), *change], rows)


def _method_table(result: Evaluation) -> Table:
    header = [TITLES[metric] for metric in _BY_METHOD] + [
        f"Change in {TITLES[m]}" for m in _CHANGES_BY_METHOD
    ]
    rows = [
        [name]
        + [figures[metric].text(metric, interval=False) for metric in _BY_METHOD]
        + [result.changes[name][m].text(m, signed=True) if name != RAW else "" for m in _CHANGES_BY_METHOD]
        for name, figures in result.figures.items()
    ]
    title = f"{result.comparison.title}. Elsewhere, 'after' is the method {result.after}"
    return Table(title, ["Method", *header], rows)


def _marked(own: ClassFigures) -> str:
    marks = {
        "estimated": own.basis == "estimated",
        "from answers": own.basis == "answers",
        "thin": own.thin,
        "worse": own.worse,
    }
    shown = ", ".join(mark for mark, applies in marks.items() if applies)
    return f"{own.name} ({shown})" if shown else own.name


def _claim(own: Reliability) -> str:
    return f"{_share(own.confidence)} / {_share(own.correct)} ({own.boxes})" if own.boxes else "-"


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"
