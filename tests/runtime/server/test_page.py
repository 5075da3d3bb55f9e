"""The server's page, in a real browser."""

import io
from itertools import combinations

import cv2
import numpy as np
import onnx
import pytest
from PIL import Image
from servers import JPEG, eventually, serving
from support import DEMO_MODEL, browser, frame

from edgecal import sdk
from edgecal.runtime import Detector

HOME_KEY, END_KEY, ENTER_KEY = "\ue011", "\ue010", "\ue007"
RECTANGLES = (
    "return [...document.querySelectorAll(arguments[0])].map(x => x.getBoundingClientRect().toJSON())"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    source = onnx.load(DEMO_MODEL)
    onnx.helper.set_model_props(source, {"names": str([f"<b>{index}</b>" for index in range(6)])})
    onnx.save(source, folder / "source.onnx")
    sdk.export(folder / "source.onnx", folder / "model.onnx")
    (folder / "a.jpg").write_bytes(JPEG)
    return folder


@pytest.fixture(scope="module")
def window(folder):
    with browser(folder) as window:
        yield window


@pytest.fixture(scope="module")
def address(folder):
    with serving(folder / "model.onnx") as (port, _):
        yield f"http://127.0.0.1:{port}/"


@pytest.fixture
def page(window, address):
    window.set_window_size(1100, 1300)
    window.get(address)
    return window


def text(page, name):
    return page.find_element("id", name).text


def choose(page, path):
    page.find_element("id", "file").send_keys(str(path))
    assert eventually(lambda: "detection" in text(page, "status") or text(page, "error"))


def test_the_table_follows_the_slider_and_names_stay_text(page, folder):
    found = Detector(folder / "model.onnx")(folder / "a.jpg", 0.01)
    choose(page, folder / "a.jpg")
    assert text(page, "status") == f"{(found.confidence >= 0.25).sum()} detections"
    page.find_element("id", "threshold").send_keys(HOME_KEY)
    assert len(page.find_elements("css selector", "#rows tr")) == len(found)
    assert page.find_elements("css selector", "#rows td")[1].text == found.class_name[0]


@pytest.mark.parametrize("width", [390, 1100])
def test_every_label_is_readable_and_linked_to_its_row(page, folder, width):
    page.set_window_size(width, 900)
    choose(page, folder / "a.jpg")
    page.find_element("id", "threshold").send_keys(HOME_KEY)
    (view,), labels = (page.execute_script(RECTANGLES, x) for x in ("#view", "#labels span"))
    assert len(labels) == len(page.find_elements("css selector", "#rows tr")) > 10
    for label in labels:
        assert all(label[side] >= view[side] - 0.5 for side in ("left", "top"))
        assert all(label[side] <= view[side] + 0.5 for side in ("right", "bottom"))
    for a, b in combinations(labels, 2):
        assert (
            min(
                a["right"] - b["left"], b["right"] - a["left"], a["bottom"] - b["top"], b["bottom"] - a["top"]
            )
            < 0.5
        )
    page.find_elements("css selector", "#rows tr")[2].click()
    assert page.find_element("css selector", "#labels .chosen").text.startswith("3")
    assert len(page.find_elements("css selector", "#boxes rect.chosen")) == 1


@pytest.mark.parametrize("kind", ["WEBP", "TIFF", "PPM"])
def test_any_format_is_shown_as_the_detector_saw_it(page, tmp_path, kind):
    upright, exif = frame()[:160, :230], Image.Exif()
    exif[0x0112] = 6
    stored, options = (np.rot90(upright), {"exif": exif}) if kind == "WEBP" else (upright, {})
    Image.fromarray(stored[..., ::-1]).save(tmp_path / f"a.{kind}", kind, **options)
    choose(page, tmp_path / f"a.{kind}")
    shot = Image.open(io.BytesIO(page.find_element("id", "view").screenshot_as_png)).convert("RGB")
    shown = cv2.resize(np.asarray(shot)[..., ::-1], (230, 160), interpolation=cv2.INTER_AREA)
    assert np.median(cv2.absdiff(shown, upright)) < 12


def test_the_same_file_can_be_chosen_again_and_a_late_error_is_dropped(page, tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"not an image")
    choose(page, tmp_path / "a.jpg")
    assert "corrupt" in text(page, "error") and not text(page, "status")
    page.execute_script(
        "const real = fetch; "
        "fetch = () => { fetch = real; return new Promise((_, fail) => window.fail = fail) }"
    )
    page.find_element("id", "file").send_keys(str(tmp_path / "a.jpg"))
    (tmp_path / "a.jpg").write_bytes(JPEG)
    choose(page, tmp_path / "a.jpg")
    page.execute_script("fail(new TypeError('Failed to fetch'))")
    assert "detections" in text(page, "status") and not text(page, "error")


@pytest.mark.parametrize(
    ("outcome", "advice"),
    [
        ("Promise.reject(new TypeError('Failed to fetch'))", "Check that it is running"),
        ("""Promise.resolve(new Response('{"error": "busy"}', {status: 503}))""", "Try again in a moment"),
    ],
)
def test_an_error_says_what_to_do(page, folder, outcome, advice):
    page.execute_script(f"fetch = () => {outcome}")
    choose(page, folder / "a.jpg")
    assert advice in text(page, "error") and not text(page, "status")


def test_a_dropped_link_is_explained(page):
    page.execute_script(
        "const link = new DataTransfer(); link.setData('text/uri-list', 'a.jpg');"
        "document.dispatchEvent(new DragEvent('drop', {dataTransfer: link}))"
    )
    assert eventually(lambda: "drop the file" in text(page, "error")) and not text(page, "status")


def test_the_slider_agrees_with_its_number_after_going_back(page, address):
    page.find_element("id", "threshold").send_keys(END_KEY)
    page.get(f"{address}health")
    page.back()
    assert float(text(page, "shown")) == float(page.find_element("id", "threshold").get_property("value"))


def test_a_token_is_asked_for_and_a_frozen_model_limits_the_slider(window, folder):
    sdk.export(folder / "model.onnx", folder / "frozen.onnx", frozen=True, threshold=0.4)
    with serving(folder / "frozen.onnx", EDGECAL_TOKEN="sésame") as (port, _):
        window.get(f"http://127.0.0.1:{port}/")
        assert eventually(lambda: "needs a token" in text(window, "error"))
        window.find_element("id", "token").send_keys("sésam" + ENTER_KEY)
        assert eventually(lambda: "token is wrong" in text(window, "error"))
        window.find_element("id", "token").send_keys("e" + ENTER_KEY)
        assert eventually(lambda: "frozen at 0.4" in text(window, "floor"))
        window.find_element("id", "threshold").send_keys(HOME_KEY)
        assert text(window, "shown") == "0.40" and not text(window, "error")
