"""Images of more than 8 bits, and the formats that phones save."""

import sys

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from converters.data.dataset import open_samples
from converters.errors import EngineryError
from converters.graph.interface import BATCH, Input, Interface

BRIGHT = np.random.default_rng(0).integers(0, 256, (16, 16, 3))
BRIGHT[0, 0] = 255
DARK = BRIGHT // 5


def read(folder, **preprocess):
    spec = Input(name="x", dtype="float32", shape=(BATCH, 16, 16, 3), layout="nhwc", preprocess=preprocess)
    with open_samples(folder, Interface(framework="onnx", inputs=(spec,), outputs=())) as samples:
        return [sample.read()["x"] for sample in sorted(samples, key=lambda sample: sample.name)]


def save(path, pixels, white, dtype="uint16", **options):
    values = pixels * (white / 255)
    values = (values if "float" in dtype else np.rint(values)).astype(dtype)
    if path.suffix == ".png":
        path.write_bytes(imagecodecs.png_encode(values))
    elif path.suffix == ".tif":
        tifffile.imwrite(
            path, values, **{"photometric": "rgb" if values.ndim == 3 else "minisblack"} | options
        )
    else:
        header = f"P{values.ndim + 3} 16 16 {options.get('largest', 65535)}\n"
        path.write_bytes(header.encode() + values.astype(">u2").tobytes())


@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize(
    ("suffix", "dtype", "white"),
    [
        *((".png", "uint16", white) for white in (255, 1023, 4095, 16383, 65535)),
        (".pnm", "uint16", 4095),
        *((".tif", dtype, 4095) for dtype in ("uint16", "int16", "int32", "uint32", "float32")),
        *((".tif", dtype, 255) for dtype in ("int32", "float32")),
        *((".tif", dtype, 1) for dtype in ("float16", "float32", "float64")),
        (".tif", "float32", 65535),
    ],
)
def test_a_deep_set_reads_as_its_8_bit_twin_and_dark_frames_stay_dark(tmp_path, suffix, dtype, white, colour):
    frames = [pixels if colour else pixels[..., 0] for pixels in (BRIGHT, DARK, DARK * 0, BRIGHT)]
    for index, pixels in enumerate(frames):
        save(tmp_path / f"{index}{suffix}", pixels, white, dtype)
    for values, pixels in zip(read(tmp_path), frames, strict=True):
        np.testing.assert_array_equal(values, np.broadcast_to(np.atleast_3d(pixels), values.shape))


def test_a_tiff_s_compression_planes_rotation_and_inversion_are_undone(tmp_path):
    save(tmp_path / "0.tif", BRIGHT, 4095, compression="lzw", byteorder=">")
    save(tmp_path / "1.tif", BRIGHT.transpose(2, 0, 1), 4095, planarconfig="separate")
    save(tmp_path / "2.tif", np.rot90(BRIGHT), 4095, extratags=[(274, "H", 1, 6)])
    save(tmp_path / "3.tif", 255 - BRIGHT[..., 0], 4095, photometric="miniswhite")
    np.testing.assert_array_equal(read(tmp_path), [BRIGHT, BRIGHT, BRIGHT, BRIGHT[..., [0, 0, 0]]])


def test_a_file_that_states_its_depth_needs_no_key(tmp_path):
    save(tmp_path / "0.pnm", DARK, 4095, largest=4095)
    save(tmp_path / "1.tif", DARK[..., 0], 4095, bitspersample=12)
    np.testing.assert_array_equal(read(tmp_path), [DARK, DARK[..., [0, 0, 0]]])


def test_a_set_that_never_reaches_white_needs_the_key(tmp_path):
    save(tmp_path / "a.png", DARK, 4095)
    with pytest.raises(
        EngineryError, match=r"(?s)highest value is 819, in 'a\.png'.*preprocess\.white_level"
    ):
        read(tmp_path)
    np.testing.assert_array_equal(read(tmp_path, white_level=4095), [DARK])
    with pytest.raises(EngineryError, match=r"'a\.png' has values up to 8\d\d, where white is 255"):
        read(tmp_path, white_level=255)


def test_a_hot_pixel_does_not_darken_the_set(tmp_path):
    values = np.rint(BRIGHT * (4095 / 255))
    values[0, 0] = 65535
    save(tmp_path / "a.png", values, 255)
    with pytest.raises(EngineryError, match=r"(?s)'a\.png' reaches 65535.*white_level"):
        read(tmp_path)
    np.testing.assert_array_equal(read(tmp_path, white_level=4095), [BRIGHT])


@pytest.mark.parametrize(("dtype", "whites"), [("uint16", (4095, 4095, 1023)), ("float32", (255, 255, 1))])
def test_a_set_of_two_depths_is_refused(tmp_path, dtype, whites):
    for index, white in enumerate(whites):
        save(tmp_path / f"{index}.tif", BRIGHT, white, dtype)
    with pytest.raises(EngineryError, match=r"1 of 3, such as '2\.tif'"):
        read(tmp_path)


def test_normalised_values_are_not_clipped_at_black(tmp_path):
    save(tmp_path / "a.tif", BRIGHT * 2 - 255, 1, "float32")
    with pytest.raises(EngineryError, match=r"(?s)values down to -0\.9.*\.npy"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pnm"])
def test_a_deep_image_that_is_cut_short_is_named(tmp_path, name):
    save(path := tmp_path / name, BRIGHT, 4095)
    whole = path.read_bytes()
    for size in (5, 20, 60, len(whole) // 2):
        path.write_bytes(whole[:size])
        with pytest.raises(EngineryError, match=f"'{name}' is corrupt"):
            read(tmp_path)


@pytest.mark.parametrize("name", ["a.avif", "a.HEIC", "a.jp2"])
def test_newer_formats_are_read_upright(tmp_path, name):
    if name.endswith("HEIC"):
        pytest.importorskip("pillow_heif").register_heif_opener()
    upright, exif = (
        np.broadcast_to(np.arange(0, 240, 15, dtype=np.uint8)[:, None, None], (16, 16, 3)),
        Image.Exif(),
    )
    exif[0x0112] = 6
    stored = upright if name.endswith("jp2") else np.rot90(upright)
    Image.fromarray(stored).save(tmp_path / name, quality=100, exif=exif.tobytes())
    np.testing.assert_allclose(read(tmp_path), [upright], atol=3)


def test_heic_without_its_decoder_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    (tmp_path / "a.heic").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(EngineryError, match=r"(?s)'a\.heic' is HEIC.*pip install pillow-heif"):
        read(tmp_path)
