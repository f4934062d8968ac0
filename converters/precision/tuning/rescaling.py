"""Rescaling gives a tensor gains and a shift where no convolution before it can make them.

    SiLU ─ Q/DQ ─ Conv    →    SiLU × g - m ─ Q/DQ ─ Conv / g + m × its weights' sum

The gains bring outlier channels in line. The shift lets the result of SiLU, HardSwish or GELU, which is
hardly ever negative, use the negative integers too. A LayerNormalization takes the gains into its own
factors. Anywhere else they are new pointwise nodes, so this is for Q/DQ alone.

A convolution's own padding would stand for `m`. So it takes a shift only where a Pad of `-m` may do that job.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from converters.errors import EngineryError
from converters.graph.editing import Builder, constant_of, input_of, required, swap_names
from converters.graph.initializers import set_constant
from converters.graph.names import key, name_of, tensors_of
from converters.graph.operators import WEIGHTED, op
from converters.graph.structure import readers, sole_reader
from converters.precision.quantization.placement import Placement
from converters.precision.record import Plan, Rescaling
from converters.precision.structure import Layer, before_fused_swishes, channel_axis, swish_of
from converters.precision.tuning.adjustments import (
    NOT_IN_THE_GRAPH,
    is_plain_conv,
    takes_a_shift,
    takes_gains,
)


@dataclass(frozen=True)
class Rescalable:
    value: ir.Value
    axis: int
    consumers: tuple[Layer, ...]
    maker: str
    """The operator of the kernel that makes the tensor. Empty if no rescaling can join that kernel."""
    pads: tuple[int, ...] = ()
    """The padding that a shift takes out of all the consumers, and puts in front of them."""

    @property
    def can_shift(self) -> bool:
        return bool(self.pads) or all(map(takes_a_shift, self.consumers))


def rescalable(placement: Placement, *, may_pad: bool) -> dict[str, Rescalable]:
    """The tensors that only quantized layers round. Any other reader goes on reading them as they were."""
    by_node = {layer.node: layer for layer in placement.layers if takes_gains(layer)}
    fused = set(map(swish_of, before_fused_swishes(placement.layers)))
    rounding = {node for node, _ in placement.edges}
    found = {}
    for value in dict.fromkeys(layer.input for layer in by_node.values()):
        axis, users = channel_axis(value), readers(value)
        if axis is None or not value.producer() or value.is_graph_output():
            continue
        consumers = tuple(by_node[node] for node in users if node in by_node and value not in node.inputs[1:])
        others, rank = set(users) - {layer.node for layer in consumers}, len(value.shape or ())
        if any(node in rounding or op(node) in WEIGHTED or node.graph is not value.graph for node in others):
            continue
        made = value if others else _before_transposes(value, axis)[0]
        # A layer goes by its result's name, which would pass on.
        if op(made.producer()) not in WEIGHTED and all(
            each.channel_axis % rank == axis for each in consumers
        ):
            maker = "" if others or made in fused else op(made.producer())
            pads = _pads(consumers) if may_pad else ()
            found[name_of(value)] = Rescalable(value, axis, consumers, maker, pads)
    return found


def _pads(consumers: tuple[Layer, ...]) -> tuple[int, ...]:
    first, *others = {tuple(layer.node.attributes.get_ints("pads", ())) for layer in consumers}
    return first if any(first) and not others and all(map(is_plain_conv, consumers)) else ()


def apply_rescaling(model: ir.Model, plan: Plan) -> None:
    """Each tensor's name passes to its rescaled form. The readers' part is in their own tuning."""
    tensors, build = tensors_of(model), Builder(model.graph, "rescaled")
    undoing = {name for name, change in plan.tuning.items() if change.input_gains}
    for name, change in plan.rescaled.items():
        if name not in tensors:
            raise EngineryError(
                f"The plan rescales '{name}', which this target's graph lacks.", NOT_IN_THE_GRAPH
            )
        value, after = tensors[name], change.axis
        uses = [use for use in value.uses() if key(use.node) in undoing]
        if not (is_shared := len(uses) < len(readers(value))):
            value, after = _before_transposes(value, change.axis)
            uses = list(value.uses())
        gains, maker = np.array(change.gains, np.float32), value.producer()
        assert maker is not None
        factors, offsets = constant_of(input_of(maker, 1)), constant_of(input_of(maker, 2))
        is_norm = op(maker) == "LayerNormalization" and after == change.rank - 1 and not is_shared
        if is_norm and factors is not None and (offsets is not None or not input_of(maker, 2)):
            set_constant(maker, 1, factors * gains, build.taken)
            moved = (np.zeros_like(factors) if offsets is None else offsets) * gains - np.float32(
                change.shift
            )
            set_constant(maker, 2, moved, build.taken)
            continue
        shape = (-1, *(1,) * (change.rank - 1 - after))
        beside = build.at(next(node for node in model.graph if value in node.inputs), f"{name}/rescaled")
        # TensorRT 8.5 fails on factors by channel before a QuantizeLinear, unless offsets come with them.
        scaled = beside.op("Mul", value, gains.reshape(shape))
        result = beside.op("Add", scaled, np.full_like(gains, -change.shift).reshape(shape))
        for new in (scaled, result):
            new.type, new.shape = value.type, value.shape
        for node, index in uses:
            node.replace_input_with(index, result)
        swap_names(value, result)
    if padded := {name: change for name, change in plan.rescaled.items() if change.pads}:
        renamed = tensors_of(model)
        for name, change in padded.items():
            _pad_in_front(renamed[name], change, build)


def _pad_in_front(value: ir.Value, change: Rescaling, build: Builder) -> None:
    convolutions = readers(value)
    first = next(node for node in build.graph if node in convolutions)
    ends = np.pad(np.reshape(change.pads, (2, -1)), ((0, 0), (2, 0))).astype(np.int64)
    beside = build.at(first, f"{name_of(value)}/padded")
    padded = beside.op("Pad", value, ends.reshape(-1), np.array(-change.shift, np.float32))
    padded.type = value.type
    for node in convolutions:
        node.replace_input_with(0, padded)
        del node.attributes["pads"]
    swap_names(value, padded)


def _before_transposes(value: ir.Value, axis: int) -> tuple[ir.Value, int]:
    """The same numbers where they are made, and which axis the channels have there."""
    while (node := value.producer()) and op(node) == "Transpose":
        source, order = required(node, 0), node.attributes.get_ints("perm")
        if not (order and sole_reader(source) and source.producer()):
            break
        value, axis = source, order[axis]
    return value, axis
