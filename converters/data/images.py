"""This module turns an image file into one sample of a model's input."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from converters.data.decoding import read_deep, read_plain
from converters.data.depth import check_range, white_level
from converters.data.entry import Entry
from converters.errors import EngineryError
from converters.graph.interface import Input, Interface
from converters.predictor.runner import Arrays
from converters.settings.preprocess import Preprocess


@dataclass(frozen=True)
class PictureInput:
    """This is the input that images feed."""

    spec: Input
    channels_first: bool
    channels: int
    size: tuple[int, int]
    """Width and height."""
    preprocess: Preprocess
    white: float | None
    """The value of white in the images that have more than 8 bits."""

    @classmethod
    def of(cls, interface: Interface, pictures: Iterable[Entry]) -> "PictureInput":
        spec = interface.inputs[0]
        shape = interface.shape_at(spec, "opt")
        first = spec.layout == "nchw" if spec.layout else len(shape) == 4 and shape[1] in (1, 3)
        if len(interface.inputs) > 1 or len(shape) != 4 or shape[1 if first else 3] not in (1, 3):
            inputs = ", ".join(f"'{known.name}' {list(known.shape)}" for known in interface.inputs)
            raise EngineryError(
                f"The data is images, but the model does not take one grey or colour picture: {inputs}.",
                "Give .npz files that hold one array for each input, under the input's name.",
            )
        channels, height, width = shape[1:] if first else (shape[3], *shape[1:3])
        preprocess = spec.preprocess or Preprocess()
        if max(len(preprocess.mean), len(preprocess.std)) > channels or (
            preprocess.color and (preprocess.color == "gray") != (channels == 1)
        ):
            raise EngineryError(
                f"The input '{spec.name}' has {channels} channel(s), which `preprocess` does not fit.",
                "Correct preprocess.color, mean and std.",
            )
        white = preprocess.white_level or white_level(pictures)
        return cls(spec, first, channels, (width, height), preprocess, white)

    def read(self, entry: Entry) -> Arrays:
        """The sample, without a batch axis."""
        image = _resized(self._decoded(entry), self.size, self.preprocess)
        pixels = np.asarray(image).reshape(image.height, image.width, self.channels)
        if self.preprocess.color == "bgr":
            pixels = pixels[..., ::-1]
        values = pixels.transpose(2, 0, 1).astype(np.float32, order="C")
        values -= np.array(self.preprocess.mean, np.float32).reshape(-1, 1, 1)
        values /= np.array(self.preprocess.std, np.float32).reshape(-1, 1, 1)
        values = values if self.channels_first else values.transpose(1, 2, 0)
        return {self.spec.name: np.ascontiguousarray(values, self.spec.dtype)}

    def _decoded(self, entry: Entry) -> Image.Image:
        mode = "L" if self.channels == 1 else "RGB"
        if not (deep := read_deep(entry)):
            return read_plain(entry, mode)
        white = deep.white or self.white
        assert white, "white_level has seen every image"
        check_range(deep, white, entry.name)
        return deep.eight_bit(white).convert(mode)


def _resized(image: Image.Image, size: tuple[int, int], preprocess: Preprocess) -> Image.Image:
    resample = Image.Resampling["BOX" if preprocess.filter == "area" else preprocess.filter.upper()]
    if preprocess.resize == "stretch":
        return image.resize(size, resample)
    ratios = (size[0] / image.width, size[1] / image.height)
    scale = max(ratios) / preprocess.crop_ratio if preprocess.resize == "crop" else min(ratios)
    width, height = (max(1, round(side * scale)) for side in image.size)
    if preprocess.resize == "letterbox":
        canvas = Image.new(image.mode, size, (preprocess.pad,) * len(image.getbands()))
        corner = ((size[0] - width) // 2, (size[1] - height) // 2)
        canvas.paste(image.resize((width, height), resample), corner)
        return canvas
    left, top = (width - size[0]) // 2, (height - size[1]) // 2
    # Resampling only the part that is kept costs the same for a panorama as for a square.
    across, down = image.width / width, image.height / height
    right, bottom = min((left + size[0]) * across, image.width), min((top + size[1]) * down, image.height)
    return image.resize(size, resample, box=(left * across, top * down, right, bottom))
