import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
from selenium.webdriver import ActionChains
from selenium.webdriver.support.ui import WebDriverWait
from support import browser

PATIENCE = 120


@contextmanager
def reviewing(model, scenes, output, token=""):
    command = [sys.executable, "-m", "edgecal.cli", "review", model, scenes.parent / "images", "-o", output]
    options = ["--questions", "6", "--frames", "10", "--threads", "1", "--no-browser"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*command, *options], env=os.environ | {"EDGECAL_TOKEN": token}, **pipes
    ) as process:
        try:
            yield process, re.search(r"http://\S+", process.stderr.readline())[0]
        finally:
            process.kill()


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    with browser(tmp_path_factory.mktemp("browser")) as driver:
        yield driver


def wait(page, condition):
    return WebDriverWait(page, PATIENCE, 0.02).until(lambda _: condition())


def element(page, name):
    return page.find_element("id", name)


def next_question(page, after=""):
    return wait(
        page, lambda: (number := element(page, "asking").get_attribute("data-number")) != after and number
    )


def shown_box(page):
    box = page.find_element("css selector", "#zoom .box")
    left, top, width, height = (float(box.get_attribute(name)) for name in ("x", "y", "width", "height"))
    return pytest.approx([left, top, left + width, top + height])


def saved(path):
    return json.loads(path.read_text())["answers"] if path.exists() else []


def test_a_person_answers_by_keys_takes_one_back_and_finishes(page, calibrated, scenes, tmp_path):
    path = tmp_path / "answers.json"
    with reviewing(calibrated, scenes, path) as (process, url):
        page.set_window_size(1280, 800)
        page.get(url)
        wait(page, element(page, "start").is_displayed)
        captions = [caption.text for caption in page.find_elements("tag name", "figcaption")]
        assert [caption.split(":")[0] for caption in captions] == ["Yes", "Yes", "Yes", "No", "No", "No"]
        ActionChains(page).send_keys("y").perform()  # Behind the examples, a key answers nothing.
        element(page, "start").click()

        number, boxes = "", []
        for key in "ynuzyyyn":
            number = next_question(page, number)
            boxes.append(shown_box(page))
            ActionChains(page).send_keys(key).perform()
            if key == "z":
                wait(page, lambda: element(page, "count").text == "2 of 6")
        wait(page, lambda: "6 answers are saved" in element(page, "closing").text)
        assert [answer["correct"] for answer in saved(path)] == [True, False, True, True, True, False]
        assert [answer["xyxy"] for answer in saved(path)] == [*boxes[:2], *boxes[4:]]
        assert saved(path)[2]["xyxy"] == boxes[2]
        assert re.search(r"within about \d+ points", element(page, "certainty").text)

        element(page, "more").click()
        next_question(page)
        assert element(page, "count").text == "6 of 56"
        element(page, "finish").click()
        output, _ = process.communicate(timeout=PATIENCE)
        assert process.returncode == 0 and "4 yes, 2 no" in output
        assert wait(page, lambda: element(page, "command").text) in output


def test_a_phone_needs_the_token_and_is_told_of_a_lost_answer(page, calibrated, scenes, tmp_path):
    path = tmp_path / "answers.json"
    with reviewing(calibrated, scenes, path, token="sésame") as (process, url):
        phone = {"width": 360, "height": 640, "deviceScaleFactor": 1, "mobile": True}
        page.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
        page.get(url)
        wait(page, element(page, "token").is_displayed)
        element(page, "token").send_keys("wrong\n")
        wait(page, lambda: "token is wrong" in element(page, "error").text)
        element(page, "token").clear()
        element(page, "token").send_keys("sésame\n")
        wait(page, element(page, "start").is_displayed)
        element(page, "start").click()

        def tap(name):
            place = element(page, name).rect
            assert place["height"] >= 44 and place["x"] + place["width"] <= 360 and place["y"] + 44 <= 640
            touch = [{"x": place["x"] + 10, "y": place["y"] + 10}]
            page.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": touch})
            page.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

        first = next_question(page)
        tap("no")
        next_question(page, first)
        wait(page, lambda: saved(path))
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 0
        tap("yes")
        wait(page, lambda: "Cannot reach edgecal" in element(page, "error").text)
        assert [answer["correct"] for answer in saved(path)] == [False]
        assert element(page, "count").text == "1 of 6"
        page.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_the_routes_hide_scores_and_refuse_other_sites_and_stale_answers(calibrated, scenes, tmp_path):
    with reviewing(calibrated, scenes, tmp_path / "answers.json") as (_, url):

        def status(route, body=None, **headers):
            try:
                return urlopen(Request(url + route, body and json.dumps(body).encode(), headers)).status
            except HTTPError as error:
                return error.code

        while not (questions := json.load(urlopen(f"{url}/state"))["questions"]):
            pass
        assert questions[0].keys() == {"number", "image", "views", "class_name", "xyxy", "rivals"}
        reply = {"question": questions[0]["number"], "correct": True}
        assert status("/answer", reply, Origin="http://elsewhere.example") == 403
        assert status(f"/picture/{reply['question']}/frame", Host="elsewhere.example") == 403
        assert status("/answer", reply | {"correct": "perhaps"}) == 400
        assert [status("/answer", reply), status("/answer", reply)] == [200, 409]
        assert len(saved(tmp_path / "answers.json")) == 1
