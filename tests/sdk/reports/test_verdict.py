from dataclasses import replace

import msgspec
import numpy as np
import pytest
from support import browser, random_run, shifted

from edgecal import sdk
from edgecal.runtime.calibration.tables import sigmoid
from edgecal.runtime.common.reports import Table
from edgecal.sdk.reports.rendering import render_findings
from edgecal.sdk.scoring.matching import Correctness, Matcher


def words(result):
    return "\n".join(block for block in render_findings(result) if isinstance(block, str))


@pytest.fixture(scope="module")
def fitted():
    return sdk.fit(random_run(0, 200), method="platt")


def test_the_verdict_comes_first_and_counts_right(fitted):
    run = random_run(1, 200)
    scores = sigmoid(run.survivors.logit)
    right, counted = Matcher(run).outcomes(scores, Correctness.parse(0.5))
    band = right[counted & (scores >= 0.7) & (scores <= 0.9)]
    result = sdk.evaluate(run, calibrator=fitted.calibrator)
    blocks = render_findings(result)
    assert f"{band.mean():.0%} were right ({len(band)} boxes) before" in blocks[0]
    assert "Nothing got worse" in words(result) and "Next: use the calibrated scores" in words(result)
    assert [len(block.rows) for block in blocks if isinstance(block, Table)] == [4]
    assert "LaECE0" not in str(blocks) and "LaECE0" in str(render_findings(result, details=True))


def test_harm_is_named(fitted):
    result = sdk.evaluate(random_run(1, 200), calibrator=shifted(fitted.calibrator, 3))
    assert result.worse == ("working_ece", "brier") and all(own.worse for own in result.classes)
    assert "Worse than the raw scores" in words(result) and "does not suit these images" in words(result)


def test_thin_and_estimated_classes_are_named():
    run = random_run(0, 60, classes=12)
    boxed = run.labels.class_id != 11
    columns = {name: getattr(run.labels, name)[boxed] for name in ("image", "class_id", "xyxy", "crowd")}
    run = replace(run, labels=replace(run.labels, **columns))
    result = sdk.fit(run, method="platt", unlabelled=["class 11"]).report
    objects = np.bincount(run.labels.class_id[~run.labels.crowd])
    assert 0 < len(result.thin_classes) < 11
    assert set(result.thin_classes) == {f"class {index}" for index in np.flatnonzero(objects < 20)}
    assert result.calibrator.estimated_classes == ("class 11",) and "scores of class 11" in words(result)
    table = next(
        x for x in render_findings(result, details=True) if isinstance(x, Table) and "by class" in x.title
    )
    assert all(("thin" in row[0]) == (int(row[1]) < 20) for row in table.rows)
    assert "estimated" in table.rows[-1][0]


def test_the_report_in_a_browser(tmp_path):
    names = ("<script>alert(1)</script>", r"$\nonsense{$ 猫", "[bold]a & b")
    run = random_run(0)
    run = replace(run, info=msgspec.structs.replace(run.info, class_names=names))
    sdk.evaluate(run, calibrator=sdk.fit(run).calibrator, html=tmp_path / "report.html")
    with browser(tmp_path) as page:
        phone = {"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": True}
        page.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
        page.get((tmp_path / "report.html").as_uri())
        assert "flatter" in page.find_element("css selector", "h1 + .callout").text
        assert not page.find_element("xpath", "//td[.='LaECE0']").is_displayed()
        page.execute_script("document.querySelectorAll('details').forEach(part => part.open = true)")
        assert set(names) <= {cell.text for cell in page.find_elements("css selector", "td:first-child")}
        pictures = page.find_elements("tag name", "img")
        # Plots are shown near their own size, so their text stays legible.
        assert len(pictures) >= 8
        assert all(x.size["width"] > 0.9 * x.get_property("naturalWidth") > 300 for x in pictures)
        too_wide = (
            "return [...document.querySelectorAll('html, .table')].filter(x => x.scrollWidth > 360).length"
        )
        assert page.execute_script(too_wide) == 0
        fetched = "return performance.getEntriesByType('resource').length + document.scripts.length"
        assert page.execute_script(fetched) == 0
