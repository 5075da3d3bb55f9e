import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest

from edgecal import sdk
from edgecal.runtime import EdgecalError
from edgecal.runtime.calibration.tables import Tables, sigmoid
from edgecal.runtime.formats.run import Survivors
from edgecal.sdk.reviewing.answers import Answer, AnswersFile, Scope, StoredFrame
from edgecal.sdk.reviewing.model.belief import Terms, learn
from edgecal.sdk.reviewing.model.correction import Correction, Learner
from edgecal.sdk.reviewing.model.estimates import Sample, precise_threshold
from edgecal.sdk.reviewing.model.starts import Prior, Start, general_start
from edgecal.sdk.scoring.validation import calibrated_scores

FRAMES, SCOPES = [StoredFrame("a", "a.jpg", 100, 100)], [Scope("", ("cat", "dog")), Scope("", ("dog",))]
PLAIN = Start("raw", Tables(), np.zeros((1, 3)), np.full(1, 0.35), np.ones(1, bool))


def asked(class_name, correct, chance, scope=0):
    box = (0, 0, 9, 9)
    return Answer(
        frame=0, class_name=class_name, xyxy=box, correct=correct, scope=scope, chance=chance, frames=1
    )


def boxes(logits):
    zeros = np.zeros(len(logits), np.int32)
    return Survivors(zeros, zeros, np.zeros((len(logits), 4)), logits, np.full(len(logits), 0.2), {})


def test_the_weights_undo_an_uneven_choice_of_questions():
    """Right boxes are asked about far more often, and a second sitting asks about dogs alone."""
    random, totals = np.random.default_rng(0), []
    correct, is_dog = np.arange(40) < 10, np.arange(40) % 2 == 1
    for _ in range(300):
        interest, answers = np.where(correct, 5.0, 1.0), []
        for scope in [0] * 10 + [1] * 6:
            chances = interest * (is_dog | (scope == 0))
            box = random.choice(40, p=(chances := chances / chances.sum()))
            answers.append(asked("dog" if is_dog[box] else "cat", bool(correct[box]), chances[box], scope))
            interest[box] = 0
        table = AnswersFile(source="", frames=FRAMES, scopes=SCOPES, answers=answers).labels().answers
        totals.append(np.bincount(2 * table.class_id + table.answer, table.weight, 4))
    assert np.mean(totals, axis=0) == pytest.approx([15, 5, 15, 5], rel=0.08)


def test_even_weights_give_the_exact_binomial_bound_and_one_scene_counts_once():
    correct = np.arange(60) % 5 > 0
    exact = binomtest(48, 60, alternative="greater").proportion_ci(0.9).low
    assert Sample(correct, np.ones(60), np.arange(60)).least_share(0.9) == pytest.approx(exact, abs=0.002)
    assert Sample(correct, np.ones(60), np.arange(60) % 5).least_share(0.9) < 0.5


def test_a_promised_precision_holds_as_often_as_it_says():
    random, kept = np.random.default_rng(0), []
    for _ in range(120):
        # The footage's scores are uniform, but high ones are asked about more. Each is 0.05 too high.
        scores = np.sqrt(random.uniform(0.01, 1, 150))
        sample = Sample(random.random(150) < scores - 0.05, 1 / scores, np.arange(150))
        if (threshold := precise_threshold(sample, scores, 0.7, 0.9)[0]) is not None:
            kept.append((threshold + 1) / 2 - 0.05 >= 0.7)
    assert len(kept) > 100 and np.mean(kept) >= 0.9


@pytest.mark.parametrize("wrong", [0.0, 0.15])
def test_wrong_answers_are_recognised_and_do_not_flatten_the_curve(wrong):
    random = np.random.default_rng(0)
    logits = random.uniform(-6, 6, 3000)
    said = (random.random(3000) < sigmoid(logits + 1)) ^ (random.random(3000) < wrong)
    belief = learn(Terms.of(PLAIN, boxes(logits), np.arange(3000)), said, 1)
    probes = np.array([-3.0, -1, 1])
    fitted = sigmoid(belief.logits(Terms.of(PLAIN, boxes(probes), np.arange(3))))
    assert belief.wrong_rate == pytest.approx(wrong, abs=0.02)
    assert fitted == pytest.approx(sigmoid(probes + 1), abs=0.05)


def test_a_held_out_score_never_sees_its_own_scenes_answers():
    logits, scene = np.linspace(-2, 2, 40), np.arange(40) // 4
    first, second = (
        Learner(
            [PLAIN], boxes(logits), np.arange(40), (logits > 0) | (flipped & (scene == 0))
        ).held_out_scores(scene)
        for flipped in (False, True)
    )
    assert (first[:4] == second[:4]).all() and (first[4:20] < second[4:20]).all()


@pytest.mark.parametrize("method", [None, "splines", "platt", "isotonic", "box-size"])
def test_the_tables_give_what_the_model_believes(run, method):
    found, every = run.survivors, np.ones(len(run.info.class_names), bool)
    start = general_start(found, len(every))
    if method:
        calibrator = sdk.fit(run, method=method).calibrator
        start = Prior(calibrator, calibrator.tables).start(run, every)
    rows = np.flatnonzero(found.logit > -2)
    terms = Terms.of(start, found, rows)
    belief = learn(
        terms[np.arange(100)], np.random.default_rng(0).random(100) < sigmoid(terms.start[:100] - 1), 6
    )
    scores = calibrated_scores(Correction(start, belief).tables(run), found, rows)
    assert np.abs(scores - sigmoid(belief.logits(terms))).mean() < 0.01
    assert np.abs(scores - sigmoid(terms.start)).mean() > 0.03


def test_a_feature_that_the_general_terms_lack_starts_flat_and_is_learnt():
    values = np.random.default_rng(0).random(600)
    found = replace(boxes(np.zeros(600)), context={"novel": values})
    start = general_start(found, 1)
    terms = Terms.of(start, found, np.arange(600))
    assert np.allclose(terms.start, 0)
    assert np.corrcoef(learn(terms, values > 0.5, 1).logits(terms), values)[0, 1] > 0.99


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"frame": 3}, "answer 1 names a frame"),
        ({"class_name": "cow"}, "'cow', which its scope lacks"),
        ({"chance": 0}, r"answers\[0\]\.chance"),
        ({"correct": "perhaps"}, r"answers\[0\]\.correct"),
        ({}, "Cannot find the frame 'a.jpg'"),
    ],
)
def test_a_damaged_answers_file_names_its_fault(tmp_path, change, message):
    answer = {"frame": 0, "class_name": "cat", "xyxy": [0, 0, 9, 9], "correct": True, "scope": 0}
    document = {
        "format": "edgecal.answers",
        "version": 1,
        "source": "site.mp4",
        "frames": [{"name": "site.mp4#0", "file": "a.jpg", "width": 100, "height": 100}],
        "scopes": [{"detector": "", "classes": ["cat"]}],
        "answers": [answer | {"chance": 0.1, "frames": 1} | change],
    }
    (tmp_path / "answers.json").write_text(json.dumps(document))
    with pytest.raises(EdgecalError, match=message):
        sdk.read_dataset(tmp_path / "answers.json")
