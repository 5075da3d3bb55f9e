"""`regressor compare`: how alike the runs' logits are, by the temperature paper's plots and tests."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import combinations
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import cramervonmises_2samp

from edgecal.runtime.common import kinds
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.outputs import Outputs
from edgecal.runtime.common.reports import Block, Table
from edgecal.sdk.regressor.domains import domain_name
from edgecal.sdk.regressor.sets import check_collected
from edgecal.sdk.reports.page import write_page
from edgecal.sdk.reports.plots import literal, new_figure
from edgecal.sdk.runs.joining import Runs, load_runs, paths_among

_QQ_POINTS = 1000
# The test ranks both samples together, which is slow; past this size it finds any difference anyway.
_MOST_TESTED = 100_000
_FEWEST_BINS, _MOST_BINS = 10, 600
_CAVEAT = (
    f"The test takes logits as independent, and sees at most {_MOST_TESTED:,} of each run. Those of one "
    "image are not independent, so a small p is weak evidence; the distance and the delta say how large "
    "a difference is."
)


@dataclass(frozen=True)
class LogitPair:
    """How two runs' candidate logits differ."""

    runs: tuple[str, str]
    emd: float
    """The earth mover's distance, in logits."""
    cliffs_delta: float
    """From -1 to 1; positive where the first run's logits tend to be the higher."""
    cvm: float
    """The Cramer-von Mises statistic."""
    p: float


@dataclass(frozen=True)
class LogitComparison:
    """What `compare_logits` found."""

    pairs: tuple[LogitPair, ...]

    @property
    def data(self) -> dict[str, Any]:
        return {"pairs": [asdict(pair) | {"runs": list(pair.runs)} for pair in self.pairs]}


def compare_logits(runs: Runs, *, html: PathLike | None = None, overwrite: bool = False) -> LogitComparison:
    """Compare the distributions of the runs' candidate logits, pair by pair.

    Args:
        runs: Two or more runs from `collect`. They need no labels.
        html: Write a page with box, histogram, Q-Q and ECDF plots here.
        overwrite: Whether `html` may replace a file that is not a report.

    Returns:
        The distances and the test for each pair.

    Raises:
        EdgecalError: There are under two runs, one holds no logits, or `html` cannot be written.
    """
    page = None if html is None else Outputs(paths_among(runs), overwrite).claim(html, kinds.REPORT)
    loaded = load_runs(runs)
    check_collected(loaded, least=2)
    names, logits = [domain_name(run) for run in loaded], [np.sort(np.asarray(run.logits)) for run in loaded]
    random = np.random.default_rng(0)
    samples = [np.sort(random.choice(x, min(len(x), _MOST_TESTED), replace=False)) for x in logits]
    pairs = []
    for first, second in combinations(range(len(loaded)), 2):
        distance, delta = distance_and_delta(logits[first], logits[second])
        test = cramervonmises_2samp(samples[first], samples[second], method="asymptotic")
        pair_names = (names[first], names[second])
        pairs.append(LogitPair(pair_names, distance, delta, float(test.statistic), float(test.pvalue)))
    found = LogitComparison(tuple(pairs))
    if page is not None:
        plots = ("Four views", _four_views(names, logits))
        write_page(page, "Logit distributions", [plots, *render_comparison(found)])
    return found


def render_comparison(found: LogitComparison) -> Iterator[Block]:
    header = ["Run", "Against", "Earth mover's", "Cliff's delta", "Cramer-von Mises", "p"]
    rows = [
        [*x.runs, f"{x.emd:.4f}", f"{x.cliffs_delta:+.4f}", f"{x.cvm:.2f}", f"{x.p:.2g}"] for x in found.pairs
    ]
    yield Table("Candidate logits", header, rows)
    yield _CAVEAT


def distance_and_delta(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    """Earth mover's distance and Cliff's delta of two sorted samples, exactly, from one merge."""
    both = np.concatenate([first, second])
    order = np.argsort(both, kind="stable")
    merged, ours = both[order], np.cumsum(order < len(first))
    ends = np.flatnonzero(np.r_[np.diff(merged) > 0, True])
    below_first, below_second = ours[ends] / len(first), (ends + 1 - ours[ends]) / len(second)
    distance = np.abs(below_first - below_second)[:-1] @ np.diff(merged[ends].astype(float))
    delta = np.diff(below_first, prepend=0) @ (np.r_[0, below_second[:-1]] + below_second - 1)
    return float(distance), float(delta)


def _four_views(names: list[str], logits: list[np.ndarray]) -> Figure:
    figure, (box, histogram, qq, ecdf) = new_figure(2, 2)
    figure.set_size_inches(11, 7.5)
    shares = (np.arange(_QQ_POINTS) + 0.5) / _QQ_POINTS
    quantiles = [x[(shares * len(x)).astype(int)] for x in logits]
    low, high = min(x[0] for x in logits), max(x[-1] for x in logits)
    # Freedman and Diaconis's width, on the pooled quartiles.
    width = 2 * np.ptp(np.quantile(quantiles, [0.25, 0.75])) / np.mean(list(map(len, logits))) ** (1 / 3)
    bins = int(np.clip((high - low) / max(width, 1e-3), _FEWEST_BINS, _MOST_BINS))
    edges = np.linspace(low, high + 1e-3, bins)
    box.boxplot(quantiles, flierprops={"markersize": 2})
    for number, (name, x, own) in enumerate(zip(names, logits, quantiles, strict=True), 1):
        histogram.plot((edges[1:] + edges[:-1]) / 2, 100 * np.diff(np.searchsorted(x, edges)) / len(x), lw=1)
        qq.plot(quantiles[0], own, lw=1)
        ecdf.plot(own, shares, lw=1, label=f"{number}: {literal(name)}")
    box.set(title="Box plot", xlabel="run", ylabel="logit")
    histogram.set(title="Histogram", xlabel="logit", ylabel="%")
    qq.set(title="Q-Q", xlabel="quantiles of run 1", ylabel="quantiles")
    ecdf.set(title="ECDF", xlabel="logit", ylabel="share at or below")
    ecdf.legend(fontsize=7)
    return figure
