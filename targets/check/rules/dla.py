"""This rule finds layers that would leave the DLA for the GPU."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from converters.graph.operators import WEIGHTED
from targets.catalogue.operators import Dla
from targets.catalogue.tables import read_table
from targets.check.blocker import Blocker
from targets.check.traced_graph import TracedGraph, fault

_XAVIER = "7.2"


def dla_layers(traced: TracedGraph) -> Iterator[Blocker]:
    if traced.options.dla is None:
        return
    if traced.sizes.smallest != traced.sizes.largest:
        cause = "The DLA takes only one input size, so the engine will take only the largest of the range."
        yield Blocker("", cause, "Set `batch` and each of `axes` to one number.", "warning", "dla")
    table = Dla(**read_table("dla"))
    for node in traced.model.graph:
        computes = any(traced.largest[value].from_data for value in node.outputs)
        if not computes or node.op_type in table.free or not (reason := _refusal(traced, node, table)):
            continue
        cause = f"The DLA {reason}"
        if traced.options.gpu_fallback:
            fix = "Each move costs time. End the model earlier with `outputs`, or change the layer."
            yield fault(node, "dla", f"{cause}, so it will run on the GPU.", fix, "warning")
        else:
            fix = "Set `gpu_fallback: true`, end the model earlier with `outputs`, or change the layer."
            yield fault(node, "dla", f"{cause}.", fix)


def _refusal(traced: TracedGraph, node: ir.Node, table: Dla) -> str | None:
    platform, found, op_type = traced.platform, traced.largest, node.op_type
    operators = list(table.operators)
    if platform.at_least("8.4"):
        operators += [*table.later, *(table.orin_only if platform.compute_capability != _XAVIER else ())]
    if op_type not in operators:
        return f"has no {op_type}"
    for known in (found[value] for value in (*node.inputs, *node.outputs) if found[value].from_data):
        batch, *sizes = [size or 1 for size in known.shape or (1,)]
        if known.dtype and known.dtype.is_integer():
            return "computes on no integers"
        if len(sizes) > 3 and op_type in table.limits:
            return f"has only a 2-D {op_type}"
        if batch > table.most_batch or max(sizes, default=0) > table.most_size:
            return f"takes a batch up to {table.most_batch}, and other axes up to {table.most_size}"
    if op_type in WEIGHTED | {"PRelu"} and found.input(node, 1).from_data:
        return f"needs constant weights for {op_type}"
    return _out_of_range(traced, node, table.limits.get(op_type, {})) or _wrong_axes(traced, node)


def _out_of_range(traced: TracedGraph, node: ir.Node, limits: Mapping[str, Sequence[int]]) -> str | None:
    for name, (low, high) in limits.items():
        given = node.attributes[name].value if name in node.attributes else ()
        if name == "kernel_shape" and not given:
            given = (traced.largest.input(node, 1).shape or ())[2:]
        if any(not low <= item <= high for item in np.atleast_1d(given)):
            return f"takes {node.op_type} with {name} of {low if low == high else f'{low} to {high}'}"
    return None


def _wrong_axes(traced: TracedGraph, node: ir.Node) -> str | None:
    before, after = traced.largest.input(node, 0).shape, traced.largest[node.outputs[0]].shape
    if not before or not after:
        return None
    if node.op_type == "Concat" and (node.attributes.get_int("axis") or 0) % len(after) != len(after) - 3:
        return "concatenates only along the channels"
    keeps_form = len(before) == len(after) == 4 and before[0] == after[0]
    if node.op_type in ("Reshape", "Slice", "Split", "Transpose") and not keeps_form:
        return f"takes {node.op_type} only between tensors of four axes and one batch"
    if node.op_type in ("Resize", "Upsample"):
        factors = [(new or 1) / (old or 1) for old, new in zip(before, after, strict=True)]
        most = 32 if node.attributes.get_string("mode", "nearest") == "nearest" else 4
        if factors[:2] != [1, 1] or any(factor % 1 or factor > most for factor in factors):
            return f"resizes only height and width, by whole factors up to {most}"
    return None
