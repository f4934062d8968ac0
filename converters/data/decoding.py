"""An image file is decoded to a Pillow image if it has 8 bits a channel, otherwise to its own values."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from converters.data.entry import HEIF, Entry
from converters.errors import EngineryError
from converters.predictor.photos import CORRUPT, MAX_PIXELS, eight_bit, orientation_of, upright

_FORMATS = ("JPEG", "PNG", "BMP", "DIB", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")


@dataclass(frozen=True)
class DeepImage:
    """A deep image has more than 8 bits a channel. Pillow would clip it, or keep only its high bytes."""

    values: np.ndarray
    """Height, width, and one or three channels."""
    orientation: int = 1
    white: int | None = None
    """The value of white, where the file states one below the largest of its type."""
    inverted: bool = False

    def eight_bit(self, white: float) -> Image.Image:
        levels = eight_bit(self.values, white)
        levels = 255 - levels if self.inverted else levels
        return upright(Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels), self.orientation)


def read_plain(entry: Entry, mode: str) -> Image.Image:
    with _explained(entry.name), _opened(entry) as image:
        plain = (image.convert("RGBA") if image.mode == "P" else image).convert(mode)
        # Only now: loading a TIFF turns it, and drops the tag.
        return upright(plain, orientation_of(image))


def read_deep(entry: Entry) -> DeepImage | None:
    """None for an image of 8 bits, of which only the header is read."""
    path = entry.path
    with _explained(entry.name):
        start = _start(path)
        if start.startswith(_TIFF_STARTS):
            return _deep_tiff(path) if _may_be_deep_tiff(entry) else None
        if not start.startswith((b"\x89PNG", b"P", b"\0\0\0\x0cjP", b"\xff\x4f")):
            return None
        with _opened(entry) as image:
            if image.format == "PNG" and start[24] == 16:
                from imagecodecs import png_decode

                values = png_decode(path.read_bytes())
                return DeepImage(_colours(values), orientation_of(image))
            if image.format == "PPM" and (deep := _deep_ppm(path, image)):
                return deep
            return DeepImage(_colours(np.asarray(image))) if image.mode[0] in "IF" else None


def _deep_ppm(path: Path, image: Image.Image) -> DeepImage | None:
    """Pillow scales the other forms by the largest value that their header states."""
    codec, _, offset, arguments = image.tile[0]  # type: ignore[attr-defined]
    if codec != "ppm" or arguments[-1] < 256:
        return None
    shape, largest = (image.height, image.width, len(image.getbands())), arguments[-1]
    values = np.fromfile(path, ">u2", int(np.prod(shape)), offset=offset).reshape(shape)
    return DeepImage(values, white=largest if largest < 65535 else None)


def _may_be_deep_tiff(entry: Entry) -> bool:
    try:
        with _opened(entry) as image:
            return bool(np.max(image.getexif().get(ExifTags.Base.BitsPerSample, 1)) > 8)
    except Image.UnidentifiedImageError:  # Pillow has no mode for colours in floats or in 32 bits
        return True


def _deep_tiff(path: Path) -> DeepImage:
    import tifffile

    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        _check_size(page.imagewidth * page.imagelength * page.imagedepth)
        inverted, grey, rgb = (page.photometric == code for code in range(3))
        if not (inverted or grey or rgb) or page.samplesperpixel > 4 or page.imagedepth > 1:
            raise ValueError("it is neither a grey nor an RGB picture")
        values = page.asarray()
        bits, orientation = page.bitspersample, page.tags.valueof("Orientation", 1)
    if values.dtype.kind not in "iuf":
        raise ValueError(f"its values are {values.dtype}")
    if not np.isfinite(values).all():
        raise ValueError("it holds NaN or infinity")
    values = np.moveaxis(values, 0, -1) if page.axes.startswith("S") else values
    stated = values.dtype.kind == "u" and bits not in (16, 32, 64)
    return DeepImage(_colours(values), orientation, 2**bits - 1 if stated else None, inverted)


def _colours(values: np.ndarray) -> np.ndarray:
    """Without alpha."""
    values = np.atleast_3d(values)
    return values[..., : 3 if values.shape[2] >= 3 else 1]


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(32)


@contextmanager
def _opened(entry: Entry) -> Iterator[Image.Image]:
    formats: tuple[str, ...] = _FORMATS
    if entry.path.suffix.lower() in HEIF or _start(entry.path)[8:12] in _HEIF_BRANDS:
        _register_heif(entry.name)
        formats += ("HEIF",)
    with Image.open(entry.path, formats=formats) as image:
        _check_size(image.width * image.height)
        yield image


def _register_heif(name: str) -> None:
    try:
        from pillow_heif import register_heif_opener
    except ImportError as error:
        raise EngineryError(
            f"The image '{name}' is HEIC, whose decoder is not installed.",
            f"Run `{sys.executable} -m pip install pillow-heif`, or convert such images to JPEG or PNG.",
        ) from error
    register_heif_opener()


def _check_size(pixels: int) -> None:
    if pixels > MAX_PIXELS:
        raise Image.DecompressionBombError


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise EngineryError(
            f"The image '{name}' has more than {MAX_PIXELS:,} pixels.", "Scale it down, or remove it."
        ) from None
    except PermissionError as error:
        raise EngineryError(
            f"The image '{name}' cannot be read: {error.strerror}.", "Check its permissions."
        ) from error
    except CORRUPT as error:
        reason = "it is in no known format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise EngineryError(
            f"The image '{name}' is corrupt: {reason}.", "Replace it, or remove it from the data."
        ) from error
