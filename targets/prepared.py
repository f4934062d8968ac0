"""`prepare_target` leaves these files in its folder for the builder.

model.onnx         what the builder is given, with its `Interface` in model.json
calibration.cache  INT8 by cache
reference.onnx     what the engine should compute: float32, plain ops, the inputs and outputs of
                   model.onnx. Absent where model.onnx is itself that graph.
simulation.onnx    that graph with the precision's rounding. Absent where model.onnx shows it.
prepared.json      the record below
nvdla/             NVDLA's network and table
"""

from typing import Literal

from pydantic import Field

from converters.heads.nms.rules import Nms
from converters.precision.formats.table import PrecisionName
from converters.records import Record


class Prepared(Record):
    format: Literal[1] = 1
    precision: PrecisionName
    typed: bool
    """Whether the graph's types carry the precision. If not, builder flags do, and INT8 allows FP16 too."""
    int8: Literal["cache", "qdq"] | None = None
    """A model's own Q/DQ nodes make it `qdq` in any precision."""
    layer_precisions: dict[str, Literal["fp32", "fp16"]] = Field(default_factory=dict)
    """Nodes of model.onnx that the builder must keep in a higher precision."""
    dla: int | None = None
    gpu_fallback: bool = True
    plugin_ops: tuple[str, ...] = ()
    """The op types in model.onnx that a plugin must provide."""
    nms: Nms | None = None
    """The rules of the graph's NMS, in whatever form it was lowered."""
    class_count: int | None = None
    """With `nms`: one more than the highest class id that it can give."""
