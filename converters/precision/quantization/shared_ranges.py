"""Some tensors must share a range, or had better, because a builder passes their values on as they are."""

from collections.abc import Collection, Mapping

import onnx_ir as ir

from converters.graph.names import key, name_of
from converters.graph.operators import op
from converters.graph.structure import sole_reader
from converters.precision.quantization.placement import KEEPS_VALUES, whole_of
from converters.precision.structure import AVERAGES, activations

_CANNOT_RESCALE = AVERAGES | KEEPS_VALUES | {"GlobalMaxPool"}


def shared_ranges(
    graph: ir.Graph, ranges: Mapping[str, float], scaled: Collection[ir.Value]
) -> dict[str, float]:
    """A tensor that is only passed on takes the range of what it becomes, which spares a rescaling."""
    shared = dict(ranges)
    for node in reversed(graph):
        if op(node) in KEEPS_VALUES and node.outputs[0] in scaled and key(node) in shared:
            for value in node.inputs:
                if value is not None and name_of(value) in shared and sole_reader(value) is node:
                    shared[name_of(value)] = shared[key(node)]
    return with_wholes_ranges(graph, shared)


def with_wholes_ranges(graph: ir.Graph, ranges: Mapping[str, float]) -> dict[str, float]:
    """Gives each part of a tensor the range of the whole, if that has one."""
    wholes = {name: name_of(whole_of(value)) for name, value in activations(graph).items()}
    return {**ranges, **{name: ranges[whole] for name, whole in wholes.items() if whole in ranges}}


def tied_ranges(graph: ir.Graph, ranges: Mapping[str, float]) -> dict[str, float]:
    """Gives one range, the widest, to the tensors between which NVDLA copies integers as they are.

    Those are the two sides of a pooling, a ReLU or a Concat, and the terms of a sum.
    """
    live = activations(graph)
    groups = {name: {name} for name in live}
    for node in graph:
        ends = (*node.inputs, *node.outputs) if op(node) in _CANNOT_RESCALE else node.inputs
        if op(node) in _CANNOT_RESCALE or op(node) == "Add":
            group = set().union(*(groups.get(name_of(value), ()) for value in ends if value))
            groups |= dict.fromkeys(group, group)
    known = {name: [ranges[each] for each in group if each in ranges] for name, group in groups.items()}
    return {**ranges, **{name: max(limits) for name, limits in known.items() if limits}}
