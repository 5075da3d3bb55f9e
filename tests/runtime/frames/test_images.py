import io

import cv2
import numpy as np
import pytest
from PIL import Image
from support import frame

from edgecal.runtime import EdgecalError
from edgecal.runtime.frames.drawing import place_labels
from edgecal.runtime.frames.images import decode_image, load_picture
from edgecal.runtime.frames.sources import open_source


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_any_usual_depth_gives_the_eight_bit_frame(bits):
    pixels = frame()
    noise = np.random.default_rng(0).integers(2 ** (bits - 8), size=pixels.shape)
    deep = ((pixels.astype(int) << (bits - 8)) + noise).astype(np.uint16)
    opaque = np.dstack([deep, np.full(deep.shape[:2], 65535, np.uint16)])
    for given in (deep, opaque, deep.astype(np.int32)):
        assert np.array_equal(load_picture(given).pixels, pixels)
    for suffix in (".png", ".tif", ".ppm"):
        assert np.array_equal(decode_image(cv2.imencode(suffix, deep)[1].tobytes(), "").pixels, pixels)
    grey = Image.fromarray(deep[..., 1].astype(np.int32))
    assert grey.mode == "I" and np.array_equal(load_picture(grey).pixels[..., 0], pixels[..., 1])


def test_a_dark_frame_or_a_stuck_pixel_does_not_mislead():
    dark = frame() // 8
    for widening in (256, 257):
        assert np.array_equal(load_picture(dark.astype(np.uint16) * widening).pixels, dark)
    stuck = cv2.resize(frame(), (1280, 720)).astype(np.uint16) << 4
    stuck[0, 0] = 65535
    assert np.array_equal(load_picture(stuck).pixels[1:], stuck[1:] >> 4)


@pytest.mark.parametrize("values", [np.full((9, 9), 0.5, np.float32), np.full((9, 9), 70_000, np.int32)])
def test_values_of_no_known_range_are_refused(values):
    with pytest.raises(EdgecalError, match="pass it as uint8"):
        load_picture(Image.fromarray(values))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_rotated_file_comes_out_upright(kind):
    upright = cv2.GaussianBlur(frame()[:120, :200], (0, 0), 2)
    turned = np.rot90(upright)
    mirrored, upside_down = np.fliplr(upright), np.flipud(upright)
    as_stored = [upright, mirrored, np.rot90(upright, 2), upside_down]
    as_stored += [np.flipud(turned), turned, np.fliplr(turned), np.rot90(upright, 3)]
    for orientation, stored in enumerate(as_stored, 1):
        exif, file = Image.Exif(), io.BytesIO()
        exif[0x0112] = orientation
        Image.fromarray(stored[..., ::-1]).save(file, kind, exif=exif)
        picture = decode_image(file.getvalue(), "")
        assert picture.size == (200, 120) and cv2.absdiff(picture.pixels, upright).mean() < 5


def test_pictures_that_cannot_be_read_are_named(tmp_path, caplog):
    for name in ("a.jpg", "b.HEIC", "notes.txt"):
        (tmp_path / name).touch()
    assert open_source(tmp_path).count == 1 and "b.HEIC" in caplog.text and "notes" not in caplog.text


def test_labels_stay_in_the_frame_and_off_each_other():
    boxes = np.array([[0, 0, 50, 50]] * 6 + [[310, 230, 320, 240]] * 6 + [[100, 100, 200, 200]] * 6)
    places = place_labels(boxes, [(70, 14)] * len(boxes), (320, 240))
    covered = np.zeros((240, 320), int)
    for left, top, right, bottom in places:
        covered[top:bottom, left:right] += 1
    assert covered.max() == 1 and covered.sum() == 70 * 14 * len(boxes)
    assert places[12] == (100, 86, 170, 100)
