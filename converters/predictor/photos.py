"""This module makes an upright photo of 8 bits from a file, a Pillow image or an array."""

import os
import struct
from typing import Any, Optional

import numpy as np
from PIL import Image

from converters.errors import EngineryError

from .preprocessing import Photo, as_image

WHITES = (1, 255, 1023, 4095, 16383, 65535)
OVERSHOOT = 0.05
"""Resampling and black-level subtraction leave values a little out of range."""
CORRUPT = (OSError, ValueError, SyntaxError, EOFError, TypeError, LookupError, RuntimeError, struct.error)
"""What decoders raise."""
MAX_PIXELS = 80_000_000

_ORIENTATION = 0x112
# Pillow's number of the transposition for each EXIF orientation. Its exif_transpose is not in old
# releases, also rewrites the tags, and fails on a mistyped one.
_UPRIGHT = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}
_DEEP_FIX = "Give the value of white, such as 4095 for 12 bits: preprocess.white_level, or --white-level."


def read_photo(source: Any, white: Optional[float] = None) -> Photo:
    """In RGB. `white` is the value of white in a picture of more than 8 bits."""
    if isinstance(source, np.ndarray):
        return _of_array(source, white, "The array")
    if not isinstance(source, (str, os.PathLike, Image.Image)):
        cause = f"A picture cannot be made of this {type(source).__name__}."
        raise EngineryError(cause, "Give a path, a Pillow image, an RGB array, or a list of them.")
    name = "The image" if isinstance(source, Image.Image) else f"The image '{source}'"
    try:
        if isinstance(source, Image.Image):
            return _of_image(source, white, name)
        with open(source, "rb") as file:
            return _of_image(Image.open(file), white, name)
    except (*CORRUPT, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or str(error).partition(" <")[0]
        raise EngineryError(f"{name} cannot be read: {reason}.", "Replace it, or leave it out.") from error


def orientation_of(image: Any) -> Any:
    tags = image.getexif() if hasattr(image, "getexif") else getattr(image, "_getexif", dict)()
    return (tags or {}).get(_ORIENTATION, 1)


def upright(image: Any, orientation: Any) -> Image.Image:
    if orientation not in _UPRIGHT:
        return image
    turned = image.transpose(_UPRIGHT[orientation])
    turned.info = {}  # or the next reader would turn it again
    return turned


def white_of(dtype: np.dtype, peak: float) -> Optional[int]:
    """The white that a picture reaches, or the only one that it can have."""
    if dtype.kind == "f" and peak <= 1 + OVERSHOOT:
        return 1
    # A type of 32 bits is mostly one of 8 that went through some arithmetic.
    if dtype.itemsize > 2 and 128 <= peak <= 255 * (1 + OVERSHOOT):
        return 255
    if 16383 < peak <= 65535:
        return 65535
    return next((white for white in WHITES[1:] if (white + 1) * 255 / 256 <= peak <= white), None)


def eight_bit(values: np.ndarray, white: float) -> np.ndarray:
    return np.rint(values.astype(np.float32) * np.float32(255 / white)).clip(0, 255).astype(np.uint8)


def settled_white(values: np.ndarray, white: Optional[float], name: str) -> float:
    """The stated white or the one that the values show, if they fit it."""
    white = white or white_of(values.dtype, float(values.max()))
    if not white:
        raise EngineryError(
            f"{name} reaches {values.max():g}, which leaves its bit depth unclear.", _DEEP_FIX
        )
    step = max(min(values.shape[:2]) // 256, 1)
    low, high = np.percentile(values[::step, ::step], (1, 99))
    if not -OVERSHOOT <= low / white <= high / white <= 1 + OVERSHOOT:
        raise EngineryError(
            f"{name} has values of {low:g} to {high:g}, where black is 0 and white is {white:g}.", _DEEP_FIX
        )
    return white


def _of_image(image: Any, white: Optional[float], name: str) -> Photo:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise ValueError(f"it has {image.width * image.height:,} pixels, and the limit is {MAX_PIXELS:,}")
    loses_bits = image.mode[0] not in "IF" and any(
        ";16" in str(tile[3]) for tile in getattr(image, "tile", None) or ()
    )
    image.load()  # before the orientation is read: loading a TIFF turns it, and drops the tag
    if image.mode[0] in "IF":
        values = np.asarray(image)
        is_16_bits = image.mode == "I" and image.format == "PNG"  # old releases widen them
        plain = as_image(_of_array(values.astype(np.uint16) if is_16_bits else values, white, name))
    else:
        plain = image.convert("RGBA") if image.mode == "P" else image
        plain = plain if plain.mode == "RGB" else plain.convert("RGB")
    if (
        loses_bits
        and image.format != "BMP"
        and (white or white_of(np.dtype("u2"), 257 * int(np.asarray(plain).max()))) != 65535
    ):
        raise ValueError("Pillow keeps only the high byte of its 16-bit colours, and they do not fill it")
    return upright(plain, orientation_of(image))


def _of_array(values: np.ndarray, white: Optional[float], name: str) -> np.ndarray:
    shape = values.shape
    values = values[..., None] if values.ndim == 2 else values
    if values.ndim != 3 or not values.size or values.shape[2] > 4 or values.dtype.kind not in "uif":
        cause = f"{name} is no picture: it has the shape {list(shape)} and the type {values.dtype}."
        raise EngineryError(cause, "Give bytes of [height, width, 3], in RGB order.")
    values = values[..., : 3 if values.shape[2] >= 3 else 1]
    if values.dtype != np.uint8:
        values = eight_bit(values, settled_white(values, white, name))
    return values if values.shape[2] == 3 else values.repeat(3, 2)
