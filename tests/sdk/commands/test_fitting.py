import json
from dataclasses import replace

import msgspec
import numpy as np
import pytest
from support import DEMO_MODEL, as_rows, browser, frame, pycocotools_figures, random_run, write_coco

from edgecal import sdk
from edgecal.runtime import EdgecalError, Ensemble
from edgecal.runtime.calibration.tables import Tables
from edgecal.sdk.demo.scenes import write_scenes
from edgecal.sdk.methods import METHODS, box_size
from edgecal.sdk.methods.samples import Fitted
from edgecal.sdk.scoring.matching import Correctness, Matcher
from edgecal.sdk.scoring.thresholds import Sweep, best_thresholds, guaranteed_threshold
from edgecal.sdk.scoring.validation import CrossValidation


def test_apply_keeps_every_row_and_agrees_with_evaluate(tmp_path):
    sdk.fit(random_run(0, 100), tmp_path / "calibrator.json")
    labels, results = write_coco(random_run(1), tmp_path)
    rows = [row | {"track": index} for index, row in enumerate(json.loads(results.read_text()))][::-1]
    results.write_text(json.dumps(rows))
    (tmp_path / "bare.json").write_text(json.dumps(json.loads(labels.read_text()) | {"annotations": []}))
    sdk.apply(tmp_path / "calibrator.json", results, tmp_path / "bare.json", tmp_path / "out.json")
    written = json.loads((tmp_path / "out.json").read_text())
    assert [row | {"score": 0} for row in written] == [row | {"score": 0} for row in rows]
    report = sdk.evaluate(detections=results, labels=labels, calibrator=tmp_path / "calibrator.json").data
    for name, value in pycocotools_figures(labels, tmp_path / "out.json").items():
        assert report["figures"]["calibrated"][name]["value"] == pytest.approx(value, abs=1e-3)
    assert report["changes"]["calibrated"]["brier"]["value"] < 0


def test_a_calibrator_with_graph_features_still_applies_to_a_results_file(tmp_path, run, calibrator):
    labels, results = write_coco(run, tmp_path)
    assert "suppressed" in " ".join(json.loads(calibrator.read_text())["tables"]["context"])
    sdk.apply(calibrator, results, labels, tmp_path / "out.json")
    assert (
        pycocotools_figures(labels, tmp_path / "out.json")["brier"]
        < pycocotools_figures(labels, results)["brier"]
    )


def test_no_fold_sees_the_images_that_it_scores():
    folds, seen = CrossValidation(Matcher(random_run(0)), Correctness.parse(0.5)), []
    folds.scores(lambda samples: seen.append(set(samples.image.tolist())) or Fitted(Tables()))
    assert all(sum(image not in part for part in seen) == 1 for image in set().union(*seen))


def test_a_worse_fit_gives_way_and_says_so(monkeypatch):
    monkeypatch.setattr(box_size, "fit_box_size", lambda samples: Fitted(Tables(temperature=5.0)))
    fitted = sdk.fit(random_run(0), method="box-size")
    assert fitted.calibrator.tables == Tables() and "gave way" in fitted.report.blocks[-1]


def test_too_little_data_and_foreign_options_are_refused():
    with pytest.raises(EdgecalError, match="at least 10 images"):
        sdk.fit(random_run(0, images=4))
    with pytest.raises(EdgecalError, match="takes no --criterion"):
        sdk.fit(random_run(0), criterion="ap")
    assert "overstates" in sdk.fit(random_run(0), training_images=True).report.blocks[-1]


def test_the_target_is_stored_and_judged_against():
    fitted = sdk.fit(random_run(0, 200), correct="iou")
    report = sdk.evaluate(random_run(1, 200), calibrator=fitted.calibrator).data
    assert report["correct"] == "iou" and report["figures"]["calibrated"]["ece"]["value"] < 2


def test_compare_has_every_method():
    assert list(sdk.evaluate(random_run(0), compare=True).data["figures"]) == ["raw", *METHODS]


def test_f1_thresholds_are_the_best_there_are():
    run = random_run(0, 100)
    matcher, scores = Matcher(run), 1 / (1 + np.exp(-run.survivors.logit))
    hit, counted = matcher.outcomes(scores, Correctness.parse(0.5))
    for class_id, threshold in enumerate(best_thresholds(matcher, scores, 0.5)["f1"].values):
        own = counted & (run.survivors.class_id == class_id)
        f1 = [
            2 * hit[own & (scores >= x)].sum() / ((own & (scores >= x)).sum() + matcher.objects[class_id])
            for x in (threshold, *scores[own])
        ]
        assert f1[0] == pytest.approx(max(f1))


@pytest.mark.parametrize(("figure", "goal"), [("precision", 0.55), ("recall", 0.5)])
def test_a_guarantee_holds_as_often_as_promised(figure, goal):
    run = random_run(0, images=3000)
    whole = Sweep.of(Matcher(run), run.survivors.logit * 0 + 1 / (1 + np.exp(-run.survivors.logit)), 0.5)
    totals = whole.reported if figure == "precision" else np.broadcast_to(whole.objects, whole.hits.shape)
    reached = []
    for rows in np.random.default_rng(0).integers(3000, size=(30, 300)):
        part = Sweep(whole.thresholds, whole.hits[rows], whole.reported[rows], whole.objects[rows])
        place = list(whole.thresholds).index(guaranteed_threshold(part, figure, goal, 0.9, 1).values[0])
        own = totals[:, place] > 0
        reached.append((whole.hits[own, place] / totals[own, place]).mean())
    assert np.mean(np.array(reached) >= goal) >= 0.9 and np.median(reached) < goal + 0.15


def test_a_guarantee_is_stored_or_declined(run):
    stored = sdk.fit(run, want_precision=0.7, want_recall=0.5).calibrator.thresholds
    assert stored["precision"].guaranteed and stored["recall"].guaranteed
    with pytest.raises(EdgecalError, match="cannot support a precision"):
        sdk.fit(run, want_precision=0.999)


def test_the_report_in_a_browser(tmp_path):
    names = ("<script>alert(1)</script>", r"$\nonsense{$ 猫", "[bold]a & b")
    run = random_run(0)
    run = replace(run, info=msgspec.structs.replace(run.info, class_names=names))
    sdk.evaluate(run, calibrator=sdk.fit(run).calibrator, html=tmp_path / "report.html")
    with browser(tmp_path) as page:
        page.get((tmp_path / "report.html").as_uri())
        assert set(names) <= {cell.text for cell in page.find_elements("css selector", "td:first-child")}
        pictures = page.find_elements("tag name", "img")
        assert len(pictures) >= 3 and all(picture.get_property("naturalWidth") > 300 for picture in pictures)
        assert (
            page.execute_script(
                "return performance.getEntriesByType('resource').length + document.scripts.length"
            )
            == 0
        )
        assert "flatter" in page.page_source


def test_test_time_augmentation(tmp_path, scenes):
    sdk.fit_tta(DEMO_MODEL, scenes, tmp_path / "tta.json", scales=[1, 1.5])
    unseen = write_scenes(tmp_path / "unseen/labels.json", range(900, 1000))
    sdk.export(DEMO_MODEL, tmp_path / "raw.onnx")
    figures = []
    for model in ("raw.onnx", "tta.json"):
        sdk.detect(tmp_path / model, unseen, threshold=0.001, coco=tmp_path / "results.json")
        figures.append(pycocotools_figures(unseen, tmp_path / "results.json"))
    assert figures[1]["ap50"] > figures[0]["ap50"] + 1 and figures[1]["working_ece"] < 6
    with Ensemble(tmp_path / "tta.json") as ensemble:
        everything = ensemble(frame(), 0.1)
        assert np.array_equal(
            as_rows(ensemble(frame(), 0.1, classes=["star"])),
            as_rows(everything[everything.class_name == "star"]),
        )
