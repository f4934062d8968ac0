"""These settings say which TensorRT a target has, and how graphs are prepared for it."""

from typing import Literal

from pydantic import Field, NonNegativeInt

from converters.settings.base import Choice, InputPath, Settings
from converters.settings.cleanup import PluginOp
from converters.settings.precision import Precision
from targets.platform import Platform


class PlatformChoice(Settings):
    board: Choice[str] | None = None
    """The board that will run the engine. `enginery targets` lists the known ones."""
    release: Choice[str] | None = None
    """The software release on that board, such as `jetpack-6.2`. It determines the TensorRT version."""
    tensorrt: Choice[str] | None = None
    """The target's TensorRT version, such as `10.3`, or `rtx` for TensorRT-RTX."""


class GraphOptions(Settings):
    int8: Choice[Literal["cache", "qdq"]] | None = None
    """Whether INT8 scales reach the builder in a calibration cache or as Q/DQ nodes in the graph, where the
    release takes both."""
    nms: Choice[Literal["auto", "efficient", "batched", "plain"]] = "auto"
    """Whether NMS runs in the EfficientNMS plugin, in the BatchedNMS plugin or as plain operators. `auto`
    takes the best that the release and the model allow."""
    dla: NonNegativeInt | None = None
    """The number of the DLA core to build for. By default the engine runs on the GPU."""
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
    raw_outputs: bool = False
    """Whether the program that loads the engine decodes the model's own outputs, and so wants no head."""
