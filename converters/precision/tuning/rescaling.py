"""Rescaling gives a tensor gains and a shift where no convolution before it can make them.

    SiLU ─ Q/DQ ─ Conv    →    SiLU × g - m ─ Q/DQ ─ Conv / g + m × its weights' sum

The gains bring outlier channels in line. The shift lets the result of SiLU, HardSwish or GELU, which is
hardly ever negative, use the negative integers too. A LayerNormalization takes the gains into its own
factors. Anywhere else they are new pointwise nodes, so this is for Q/DQ alone.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from converters.errors import EngineryError
from converters.graph.editing import Builder, constant_of, input_of, required, swap_names
from converters.graph.initializers import set_constant
from converters.graph.names import name_of, tensors_of
from converters.graph.operators import WEIGHTED, op
from converters.graph.structure import readers, sole_reader
from converters.precision.quantization.placement import Placement
from converters.precision.record import Rescaling
from converters.precision.structure import POINTWISE, Layer, after_swish, channel_axis
from converters.precision.tuning.adjustments import NOT_IN_THE_GRAPH, takes_a_shift, takes_gains

_FUSES_POINTWISE = POINTWISE - {"Relu", "Clip", "Add"} | {"Gelu", "Mish"}


@dataclass(frozen=True)
class Rescalable:
    value: ir.Value
    axis: int
    consumers: tuple[Layer, ...]
    maker: str
    """The operator of the kernel that makes the tensor. Empty for a convolution with a fused activation."""

    def new_kernels(self, tensorrt_8: bool = False) -> int:
        """TensorRT 8 joins no factors by channel to a pointwise kernel, nor a QuantizeLinear to them."""
        if self.maker == "LayerNormalization":
            return 0
        return 2 if tensorrt_8 else int(self.maker not in _FUSES_POINTWISE)

    @property
    def can_shift(self) -> bool:
        return all(map(takes_a_shift, self.consumers))


def rescalable(placement: Placement) -> dict[str, Rescalable]:
    """The tensors that only quantized layers read."""
    by_node = {layer.node: layer for layer in placement.layers if takes_gains(layer)}
    fused = {after_swish(layer) for layer in placement.layers}
    found = {}
    for value in dict.fromkeys(layer.input for layer in by_node.values()):
        axis, users = channel_axis(value), readers(value)
        if axis is None or not value.producer() or value.is_graph_output():
            continue
        consumers = tuple(by_node[node] for node in users if node in by_node and value not in node.inputs[1:])
        rank = len(value.shape or ())
        if len(consumers) == len(users) and all(layer.channel_axis % rank == axis for layer in consumers):
            made = _before_transposes(value, axis)[0]
            if op(made.producer()) in WEIGHTED:  # a layer goes by its result's name, which would pass on
                continue
            maker = "" if made in fused else op(made.producer())
            found[name_of(value)] = Rescalable(value, axis, consumers, maker)
    return found


def apply_rescaling(model: ir.Model, rescalings: Mapping[str, Rescaling]) -> None:
    """Each tensor's name passes to its rescaled form. The readers' part is in their own tuning."""
    tensors, build = tensors_of(model), Builder(model.graph, "rescaled")
    for name, change in rescalings.items():
        if name not in tensors:
            raise EngineryError(
                f"The plan rescales '{name}', which this target's graph lacks.", NOT_IN_THE_GRAPH
            )
        value, after = _before_transposes(tensors[name], change.axis)
        gains, maker = np.array(change.gains, np.float32), value.producer()
        assert maker is not None
        factors, offsets = constant_of(input_of(maker, 1)), constant_of(input_of(maker, 2))
        is_norm = op(maker) == "LayerNormalization" and after == change.rank - 1
        if is_norm and factors is not None and (offsets is not None or not input_of(maker, 2)):
            set_constant(maker, 1, factors * gains, build.taken)
            moved = (np.zeros_like(factors) if offsets is None else offsets) * gains - np.float32(
                change.shift
            )
            set_constant(maker, 2, moved, build.taken)
            continue
        uses, shape = list(value.uses()), (-1, *(1,) * (change.rank - 1 - after))
        beside = build.at(next(node for node in model.graph if value in node.inputs), f"{name}/rescaled")
        # TensorRT 8.5 fails on factors by channel before a QuantizeLinear, unless offsets come with them.
        scaled = beside.op("Mul", value, gains.reshape(shape))
        result = beside.op("Add", scaled, np.full_like(gains, -change.shift).reshape(shape))
        for new in (scaled, result):
            new.type, new.shape = value.type, value.shape
        for node, index in uses:
            node.replace_input_with(index, result)
        swap_names(value, result)


def _before_transposes(value: ir.Value, axis: int) -> tuple[ir.Value, int]:
    """The same numbers where they are made, and which axis the channels have there."""
    while (node := value.producer()) and op(node) == "Transpose":
        source, order = required(node, 0), node.attributes.get_ints("perm")
        if not (order and sole_reader(source) and source.producer()):
            break
        value, axis = source, order[axis]
    return value, axis
