"""This pass makes a float16 model compute in float32, so that it takes any precision."""

import onnx_ir as ir

from converters.cleanup.state import Change, State
from converters.cleanup.widening.dequantize import has_tensorrt_qdq
from converters.cleanup.widening.proof import check_widened
from converters.graph.editing import Builder, replace_output
from converters.graph.names import name_of, results_of
from converters.graph.operators import SHAPE_ONLY, op
from converters.graph.retyping import widen_inside
from converters.graph.shapes import infer_shapes

HALF = ir.DataType.FLOAT16
_CONTINUOUS = SHAPE_ONLY | {"Mul", "Sigmoid", "Relu", "Concat", "Split", "Reshape", "Transpose", "Identity"}
"""What these read needs no cut in the check: they neither decide on a rounded value nor magnify its error."""


def widen_float16(state: State) -> Change | None:
    """Inputs and outputs keep their type. So does all of a model whose plugins or Q/DQ nodes may need it."""
    model, graph = state.model, state.graph
    if state.settings.plugin_ops or not _mentions_float16(model) or has_tensorrt_qdq(model):
        return None
    infer_shapes(model)
    nodes = [node for node in graph.all_nodes() if any(value.dtype == HALF for value in node.outputs)]
    has_weights = any(value.dtype == HALF for value in graph.initializers.values())
    if not has_weights and all(op(node) == "Cast" and not node.outputs[0].uses() for node in nodes):
        return None
    for value in [value for value in graph.outputs if value.dtype == HALF and value.uses()]:
        # The output's name will go to a Cast, and the check must find what the other nodes read.
        replace_output(value, Builder(graph, "float16").op("Identity", value))
    cuts = [
        name_of(value)
        for value in results_of(graph)
        if value.dtype == HALF and not _CONTINUOUS.issuperset(map(op, value.consumers()))
    ]
    half = model.clone()
    widen_inside(model, HALF)
    return Change(
        "the model was stored in float16, and computes in float32",
        nodes,
        proof=lambda name, runs: check_widened(name, half, model, cuts, runs),
    )


def _mentions_float16(model: ir.Model) -> bool:
    ends = (value for graph in model.graphs() for value in (*graph.inputs, *graph.initializers.values()))
    casts = (node.attributes.get_int("to") for node in model.graph.all_nodes() if op(node) == "Cast")
    return HALF in (*(value.dtype for value in ends), *casts)
