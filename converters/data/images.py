"""This module turns an image file into one sample of a model's input."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image

from converters.data.decoding import read_deep, read_plain
from converters.data.depth import check_range, white_level
from converters.data.entry import Entry
from converters.errors import EngineryError
from converters.graph.interface import Input, Interface
from converters.predictor.preprocessing import Placement, Preprocessing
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

    @cached_property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing.of(self.preprocess.model_dump())

    def read(self, entry: Entry) -> Arrays:
        """The sample, without a batch axis."""
        return self.read_placed(entry)[0]

    def read_placed(self, entry: Entry) -> tuple[Arrays, Placement]:
        """The sample, and where the photo lies in it."""
        width, height = self.size
        shape = (self.channels, height, width) if self.channels_first else (height, width, self.channels)
        sample = np.empty(shape, self.spec.dtype)
        planes = sample if self.channels_first else sample.transpose(2, 0, 1)
        return {self.spec.name: sample}, self.preprocessing.fill(planes, self._decoded(entry))

    def _decoded(self, entry: Entry) -> Image.Image:
        mode = "L" if self.channels == 1 else "RGB"
        if not (deep := read_deep(entry)):
            return read_plain(entry, mode)
        white = deep.white or self.white
        assert white, "white_level has seen every image"
        check_range(deep, white, entry.name)
        return deep.eight_bit(white).convert(mode)
