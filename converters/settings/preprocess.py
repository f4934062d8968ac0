"""These settings say how a picture becomes a model's input."""

from collections.abc import Collection, Iterable
from typing import Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from converters.settings.base import Choice, Many, Settings


class Preprocess(Settings):
    """Resizes, then computes `(pixel - mean) / std` on pixels of 0..255."""

    resize: Choice[Literal["stretch", "crop", "squash", "letterbox"]] = "stretch"
    """How a picture gets the input's size. `stretch` ignores its proportions. `crop` scales the short side to
    the size divided by `crop_ratio`, and keeps the centre. `squash` does that to each side, ignoring the
    proportions. `letterbox` fits it whole, between bars."""
    crop_ratio: float = Field(0.875, gt=0, le=1)
    """The share of the short side that `crop` keeps, or of each side that `squash` does."""
    crop_rounding: Choice[Literal["nearest", "torchvision"]] = "nearest"
    """How `crop` rounds the scaled size and the corner: to the nearest pixel, or just as torchvision and timm
    do. The two differ by up to a pixel."""
    align: Choice[Literal["center", "corner"]] = "center"
    """Where `letterbox` puts the picture: in the middle, or at the top left with bars right and below."""
    pad: int = Field(114, ge=0, le=255)
    """The pixel value of the letterbox's bars. For a model with a DeepStream bundle the default is 0."""
    filter: Choice[Literal["nearest", "bilinear", "bicubic", "lanczos", "area"]] = "bilinear"
    """The filter with which pictures are resized."""
    antialias: bool = True
    """Whether the filter widens when a picture shrinks, as Pillow's does. OpenCV's does not."""
    rounded: bool = True
    """Whether resized pixels are rounded to whole numbers. torchvision's detectors resize floats, and do not.
    An input of integers is always rounded."""
    color: Choice[Literal["rgb", "bgr", "gray"]] | None = None
    """The channel order. Default: `gray` for one channel, otherwise `rgb`."""
    mean: Many[float] = (0.0,)
    """This is subtracted from pixels of 0..255. Give one number, or one per channel in `color` order.
    Multiply a PyTorch recipe's numbers by 255."""
    std: Many[PositiveFloat] = (1.0,)
    """Pixels are divided by this after `mean` is subtracted. It has the same form and scale as `mean`."""
    white_level: PositiveFloat | None = None
    """The value of white in images of more than 8 bits, such as 4095 for 12. Default: what the data shows."""
    fold: bool = False
    """Moves `mean` and `std` into the graph, so that the engine takes pixels of 0..255. A model with a
    DeepStream bundle does that by default if its channels differ in `std`."""

    @model_validator(mode="after")
    def _one_per_channel(self) -> Self:
        allowed = (1,) if self.color == "gray" else (1, 3)
        for key, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in allowed:
                raise ValueError(f"{key} has {len(values)} numbers; give one, or one per channel")
        return self

    @model_validator(mode="after")
    def _pillow_gives_bytes(self) -> Self:
        if not self.rounded and (self.antialias or self.filter == "area"):
            raise ValueError("`rounded: false` needs `antialias: false`, and a filter other than `area`")
        return self

    def overridden_by(self, given: Self) -> Self:
        """This with the keys that `given` sets. A `mean` and a `std` only make sense together."""
        keys, scale = given.model_fields_set, {"mean", "std"}
        keys = keys | scale if keys & scale else keys
        if given.filter == "area" or (given.antialias and "antialias" in keys):  # neither can keep floats
            keys = keys | {"rounded"}
        return self.model_copy(update={key: getattr(given, key) for key in keys})

    def for_nvinfer(self, chosen: Collection[str] = ()) -> Self:
        """What DeepStream can feed, so that it is also what is measured. The `chosen` keys stay.

        nvinfer has one scale factor for all channels, pads with black and cannot crop.
        """
        fed: dict[str, object] = {"fold": True} if len(set(self.std)) > 1 else {}
        if self.resize != "stretch":
            fed |= {"pad": 0} if self.resize == "letterbox" else {"resize": "stretch"}
        return self.model_copy(update={key: value for key, value in fed.items() if key not in chosen})


def as_typed(mean: Iterable[float], std: Iterable[float]) -> str:
    """The two keys as a config writes them."""

    def numbers(values: Iterable[float]) -> str:
        texts = [f"{value:g}" for value in values]
        return texts[0] if len(set(texts)) == 1 else f"[{', '.join(texts)}]"

    return f"`mean: {numbers(mean)}, std: {numbers(std)}`"
