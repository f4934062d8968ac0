"""These settings say which TensorRT a target has, and how graphs are prepared for it."""

from typing import Literal

from pydantic import Field, NonNegativeInt

from converters.settings.base import Choice, InputPath, Settings
from converters.settings.cleanup import PluginOp
from converters.settings.precision import Precision
from targets.platform import Platform


class PlatformChoice(Settings):
    board: Choice[str] | None = None
    """A board of the catalogue; `enginery targets` lists them."""
    release: Choice[str] | None = None
    """A release of the catalogue, such as `jetpack-6.2`."""
    tensorrt: Choice[str] | None = None
    """A TensorRT version, or `rtx`."""


class GraphOptions(Settings):
    int8: Choice[Literal["cache", "qdq"]] | None = None
    """The form of INT8, where the release takes both."""
    nms: Choice[Literal["auto", "efficient", "batched", "plain"]] = "auto"
    """What NMS becomes: EfficientNMS, BatchedNMS or plain operators. `auto` takes the best that fits."""
    dla: NonNegativeInt | None = None
    """The DLA core to build for."""
    gpu_fallback: bool = True
    """Lets layers that the DLA cannot run go to the GPU."""


class PrepareSettings(Settings):
    platform: Platform
    options: GraphOptions = GraphOptions()
    precision: Precision = "fp32"
    plugin_ops: dict[str, PluginOp] = Field(default_factory=dict)
    data: InputPath | None = None
    """INT8 only: the calibration data, for the ranges of tensors that lowering makes."""
    deepstream: bool = False
    """Whether nvinfer will load the engine, and so must be able to bind its inputs and outputs."""
