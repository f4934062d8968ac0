"""The resize, against the plain formula and against OpenCV, Ultralytics, torchvision and timm."""

import subprocess

import numpy as np
import pytest
from PIL import Image

from converters.predictor.preprocessing import Placement, Preprocessing
from converters.settings.preprocess import Preprocess
from tests.conftest import ROOT


def noise(height, width, channels=3):
    return np.random.default_rng(0).integers(0, 256, (height, width, channels), np.uint8)


def filled(photo, height, width, **keys):
    sample = np.full((photo.shape[2], height, width), np.nan, np.float32)
    return sample, Preprocessing(**keys).fill(sample, photo)


@pytest.mark.parametrize(
    "shape", [(7, 5, 3), (20, 36, 1), (60, 108, 3), (40, 72, 3), (80, 72, 1), (333, 91, 3), (1, 1, 3)]
)
def test_without_antialias_each_pixel_is_made_of_its_four_neighbours(shape):
    wanted = photo = noise(*shape)
    for axis, size in ((0, 20), (1, 36)):
        old = np.arange(shape[axis])
        places = (np.arange(size) + 0.5) * shape[axis] / size - 0.5
        wanted = np.apply_along_axis(lambda line: np.interp(places, old, line), axis, wanted)  # noqa: B023
    sample, _ = filled(photo, 20, 36, antialias=False)
    assert (sample == sample.round()).all() and np.abs(sample.transpose(1, 2, 0) - wanted).max() < 0.501
    exact, _ = filled(photo, 20, 36, antialias=False, rounded=False)
    np.testing.assert_allclose(exact.transpose(1, 2, 0), wanted, atol=1e-3)
    integers = np.empty(sample.shape, np.uint8)
    Preprocessing(antialias=False, rounded=False).fill(integers, photo)
    np.testing.assert_array_equal(integers, sample)


@pytest.mark.parametrize("keys", [{}, {"antialias": False, "filter": "area"}])
def test_filters_that_only_give_bytes_cannot_be_asked_for_floats(keys):
    with pytest.raises(ValueError, match="needs `antialias: false`"):
        Preprocess(rounded=False, **keys)


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize(("align", "top"), [("center", 2), ("corner", 0)])
def test_the_placement_says_where_a_letterbox_put_the_photo(align, top, antialias):
    photo = np.full((30, 80, 3), (10, 20, 30), np.uint8)
    keys = {"color": "bgr", "mean": (2, 4, 6), "std": (2,), "pad": 100, "antialias": antialias}
    sample, placement = filled(photo, 8, 8, resize="letterbox", align=align, **keys)
    assert placement == Placement((80, 30), (8, 8), 0, top, 8, 3)
    wanted = np.full((8, 8, 3), (49, 48, 47))
    wanted[top : top + 3] = (14, 8, 2)
    np.testing.assert_array_equal(sample.transpose(1, 2, 0), wanted)


@pytest.mark.parametrize("dtype", ["uint8", "float16"])
def test_a_sample_of_any_type_and_layout_gets_pillows_pixels(dtype):
    photo, sample = noise(50, 70), np.empty((99, 16, 3), dtype)
    kept = photo.copy()
    Preprocessing(filter="bicubic").fill(sample.transpose(2, 0, 1), photo)
    np.testing.assert_array_equal(sample, Image.fromarray(photo).resize((16, 99), Image.Resampling.BICUBIC))
    np.testing.assert_array_equal(photo, kept)


LIBRARIES = """
import cv2, numpy as np
from PIL import Image
from timm.data import create_transform
from torchvision import transforms
from ultralytics.data.augment import LetterBox
from converters.predictor.preprocessing import Preprocessing

def same(wanted, most=1, **keys):
    sample = np.empty((3, *np.shape(wanted)[:2]), np.float32)
    Preprocessing(**keys).fill(sample, photo)
    assert np.abs(sample.transpose(1, 2, 0) - wanted).max() <= most, (photo.shape, keys)

CROP = dict(resize="crop", crop_rounding="torchvision")
LANCZOS, random = cv2.INTER_LANCZOS4, np.random.default_rng(0)
for shape in [(192, 108), (128, 96), (64, 37), *random.integers(30, 300, (25, 2))]:
    photo = random.integers(0, 256, (*shape, 3), np.uint8)
    image = Image.fromarray(photo)
    for name, code in dict(bilinear=cv2.INTER_LINEAR, bicubic=cv2.INTER_CUBIC, lanczos=LANCZOS).items():
        same(cv2.resize(photo, (50, 70), interpolation=code), filter=name, antialias=False)
    for align in ("center", "corner"):
        boxed = LetterBox((64, 96), center=align == "center")(image=photo)
        same(boxed, resize="letterbox", align=align, antialias=False)
    same(transforms.CenterCrop(56)(transforms.Resize(58)(image)), 0, **CROP, crop_ratio=0.9655)
    for size in ((56, 56), (48, 64)):
        timm = create_transform((3, *size), crop_pct=0.95, interpolation="bicubic", normalize=False)
        same(timm(image).numpy().transpose(1, 2, 0), 0, **CROP, crop_ratio=0.95, filter="bicubic")
"""


def test_the_pixels_are_those_of_the_models_own_libraries(vision_python):
    ran = subprocess.run([vision_python, "-c", LIBRARIES], cwd=ROOT, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


@pytest.mark.parametrize("keys", [{"std": (255,)}, {"mean": (9,), "color": "bgr"}, {"mean": (1, 2, 3)}])
def test_a_sample_that_is_used_again_keeps_nothing_of_the_photo_before(keys):
    preprocessing, placement = Preprocessing(resize="letterbox", **keys), None
    sample = np.full((3, 16, 16), np.nan, np.float32)
    for height, width in [(8, 16), (8, 16), (16, 4), (16, 16), (2, 16), (12, 16), (16, 10), (16, 6)]:
        photo = noise(height, width)
        placement = preprocessing.fill(sample, photo, placement)
        bars = [((16 - height) // 2,) * 2, ((16 - width) // 2,) * 2, (0, 0)]
        pixels = np.pad(photo, bars, constant_values=114)[..., :: -1 if "color" in keys else 1]
        wanted = (pixels - np.float32(preprocessing.mean)) / np.float32(preprocessing.std)
        np.testing.assert_array_equal(sample, wanted.transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("rounding", "placed"), [("nearest", (-59, -16, 343, 256)), ("torchvision", (-59, -16, 342, 256))]
)
def test_a_crop_is_rounded_as_asked(rounding, placed):
    assert Preprocessing("crop", crop_rounding=rounding).place((502, 375), (224, 224))[2:] == placed
