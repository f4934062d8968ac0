"""The reader that a board has, with Pillow alone."""

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from converters.errors import EngineryError
from converters.predictor.photos import read_photo

GREY = np.uint8([[0, 50, 100], [150, 200, 255]])
RGB = GREY[..., None].repeat(3, 2)


def test_every_form_gives_the_same_upright_photo(tmp_path):
    turned = Image.Exif()
    turned[0x112] = 6
    Image.fromarray(np.rot90(RGB)).save(tmp_path / "turned.png", exif=turned)
    Image.fromarray(GREY).convert("LA").save(tmp_path / "alpha.png")
    Image.fromarray(GREY * np.uint16(257)).save(tmp_path / "deep.png")
    (tmp_path / "colours.png").write_bytes(imagecodecs.png_encode(RGB * np.uint16(257)))
    with Image.open(tmp_path / "turned.png") as opened:
        for source in (*tmp_path.iterdir(), opened, GREY, RGB / 255, np.dstack([RGB, GREY])):
            np.testing.assert_array_equal(read_photo(source), RGB, str(source))


def test_an_unclear_depth_needs_the_value_of_white(tmp_path):
    dark = GREY * np.uint16(8)
    with pytest.raises(EngineryError, match="bit depth unclear"):
        read_photo(dark)
    np.testing.assert_array_equal(read_photo(dark, white=2040), RGB)
    with pytest.raises(EngineryError, match="white is 255"):
        read_photo(dark, white=255)
    (tmp_path / "colours.png").write_bytes(imagecodecs.png_encode(RGB * np.uint16(16)))
    with pytest.raises(EngineryError, match="high byte"):
        read_photo(tmp_path / "colours.png", white=4095)


@pytest.mark.parametrize(
    "source", [np.zeros((3, 8, 8), np.uint8), np.zeros((0, 0, 3)), None, "gone.jpg", __file__]
)
def test_what_is_no_picture_is_refused(source):
    with pytest.raises(EngineryError, match=r"no picture|cannot be"):
        read_photo(source)
