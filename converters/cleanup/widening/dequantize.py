"""This pass turns a model that was quantized for a CPU back into a float one, which takes any precision."""

from collections import Counter
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from converters.cleanup.state import Change, State
from converters.cleanup.widening.dequantizer import Dequantizer
from converters.cleanup.widening.dynamic_rules import DYNAMIC_RULES
from converters.cleanup.widening.proof import check_dequantized
from converters.cleanup.widening.static_rules import STATIC_RULES
from converters.errors import Unsupported
from converters.evaluate.runtime import CannotRun, Session
from converters.graph.cutting import remove_unused_inputs, replace_node, with_outputs
from converters.graph.editing import constant_of, input_of
from converters.graph.names import name_of
from converters.graph.operators import QDQ, RANDOM, is_standard
from converters.graph.shapes import infer_shapes
from converters.graph.structure import downstream

T = ir.DataType
_RULES = STATIC_RULES | DYNAMIC_RULES
_MICROSOFT = "com.microsoft"
_UNSIGNED = (T.UINT4, T.UINT8, T.UINT16)


def dequantize(state: State) -> Change | None:
    """The weights keep their rounding and the activations lose theirs, but not their saturation."""
    model, graph = state.model, state.graph
    if not (nodes := _quantized_nodes(graph)):
        return None
    infer_shapes(model)
    constants = _computed_constants(model, nodes)
    if not any(_is_for_cpu(node, constants) for node in nodes):
        return None
    dequantizer, done = Dequantizer(model.clone(), graph, constants), []
    for node in nodes:
        dequantizer.build = dequantizer.build.at(node)
        with suppress(Unsupported):  # the target's check names what is left
            if results := _RULES[node.op_type](dequantizer, node):
                replace_node(node, results)
            done.append(node)
    if not done:
        return None
    kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(node.op_type for node in done).items())
    return Change(
        f"the model was quantized for a CPU ({kinds}), and computes in float32 with its rounded weights",
        done,
        proof=lambda name, runs: check_dequantized(
            name, dequantizer.source, model, dequantizer.roundings, runs
        ),
    )


def has_tensorrt_qdq(model: ir.Model) -> bool:
    """Whether the graph has Q/DQ nodes that stay as they are."""
    if not any(node.op_type.endswith(tuple(QDQ)) for node in model.graph.all_nodes()):
        return False
    nodes = _quantized_nodes(infer_shapes(model).graph)
    constants = _computed_constants(model, nodes)
    return not any(_is_for_cpu(node, constants) for node in nodes)


def _quantized_nodes(graph: ir.Graph) -> list[ir.Node]:
    known = (node for node in graph if node.op_type in _RULES)
    return [
        node for node in known if (is_standard(node) or node.domain == _MICROSOFT) and not _has_floats(node)
    ]


def _level_type(node: ir.Node) -> ir.DataType | None:
    if (zero := input_of(node, 2)) is not None:
        return zero.dtype
    if node.op_type == "QuantizeLinear":
        return T(node.attributes.get_int("output_dtype") or T.UINT8)
    return levels.dtype if (levels := node.inputs[0]) else None


def _has_floats(node: ir.Node) -> bool:
    """Whether it is Q/DQ of FP8 or FP4."""
    dtype = _level_type(node) if node.op_type in QDQ else None
    return dtype is not None and dtype.is_floating_point()


def _is_for_cpu(node: ir.Node, constants: dict[ir.Value, np.ndarray]) -> bool:
    """TensorRT takes only ONNX's own Q/DQ, of signed levels around zero."""
    if node.op_type not in QDQ or node.domain == _MICROSOFT or _level_type(node) in _UNSIGNED:
        return True
    if node.op_type == "QuantizeLinear" and _level_type(node) == T.INT16:
        return True
    given = input_of(node, 2)
    zero = constants[given] if given in constants else constant_of(given)
    return zero is not None and bool(zero.astype(np.int64).any())


def _computed_constants(model: ir.Model, nodes: list[ir.Node]) -> dict[ir.Value, np.ndarray]:
    """The inputs that only look computed. PyTorch puts a Cast or a ConstantOfShape ahead of each scale."""
    graph = model.graph
    drawn = [node for node in graph if node.op_type in RANDOM]
    varying = downstream(
        graph, [*graph.inputs, *(value for node in (*nodes, *drawn) for value in node.outputs)]
    )
    read = dict.fromkeys(value for node in nodes for value in node.inputs if value is not None)
    wanted = [value for value in read if value not in varying and constant_of(value) is None]
    if not wanted:
        return {}
    part = with_outputs(model, map(name_of, wanted))
    remove_unused_inputs(part.graph)
    try:
        arrays = Session(part, optimize=False).run({})
    except CannotRun:
        return {}
    return {value: arrays[name_of(value)] for value in wanted}
