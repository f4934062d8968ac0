"""These settings say what is written around an engine for the program that will serve it."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from converters.settings.base import Choice, FreeForm, InputPath, Many, Settings
from targets.bundles.servers import SERVERS
from targets.platform import Platform
from targets.settings.build import BuilderOptions, Word


class DeepStream(Settings):
    """What the model cannot tell about its nvinfer config."""

    network: Choice[Literal["detector", "classifier", "segmentation", "other"]] | None = None
    """How nvinfer reads the outputs. The default is `classifier` for a model with one score for each label,
    `detector` for one with NMS or a `parser`, and otherwise `other`, which passes the raw tensors on."""
    parser: Word | None = None
    """The name of your own function that parses the outputs."""
    parser_library: Word | None = None
    """The library that holds `parser`, by its path on the board."""
    threshold: float | None = Field(None, ge=0, le=1)
    """The lowest score that is shown. By default a detector shows all that its NMS keeps, a segmenter each
    pixel's best class, and any other model the scores from 0.25."""
    source: Word = "file:///opt/nvidia/deepstream/deepstream/samples/streams/sample_720p.mp4"
    """The video that the app config plays."""
    properties: dict[str, FreeForm] = Field(default_factory=dict)
    """More keys for nvinfer's `[property]` group. They replace the derived ones."""


class Triton(Settings):
    version: PositiveInt = 1
    """The model's version number, which names its folder in the repository."""
    instances: PositiveInt = 1
    """How many copies of the engine run on each GPU."""
    queue_delay_us: NonNegativeInt = 0
    """How many microseconds a request may wait for others to fill a batch."""


class BundleOptions(Settings):
    """The target's side of a bundle."""

    bundles: Many[Choice[Literal[*SERVERS]]] = ()  # type: ignore[valid-type]
    """The servers to write a configuration for."""


class ModelBundleOptions(Settings):
    """The model's side of a bundle."""

    labels: InputPath | tuple[str, ...] | None = None
    """The class names from class 0 on: a list, or a text file with one a line. Default: the model's own."""
    deepstream: DeepStream = DeepStream()
    """Details of the DeepStream bundle."""
    triton: Triton = Triton()
    """Details of the Triton bundle."""


class BundleSettings(Settings):
    name: str
    platform: Platform
    builder: BuilderOptions = BuilderOptions()
    target: BundleOptions = BundleOptions()
    model: ModelBundleOptions = ModelBundleOptions()
