"""This module runs tf2onnx so that one graph always gives the same bytes, and says what it lacks."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
from tf2onnx import constants, optimizer, tfonnx, utils
from tf2onnx import graph as tf2onnx_graph
from tf2onnx.handler import tf_op

from converters.errors import EngineryError
from converters.tensorflow.wiring import GraphDef, every_node, node_name, operands, short_name
from converters.tensorflow.worker.graph_index import GraphIndex
from converters.tensorflow.worker.inlining import optimised
from converters.tensorflow.worker.network import first_line

OPSET = min(17, max(constants.OPSET_TO_IR_VERSION))
_NOT_LAYERS = ("Identity", "IdentityN", "Placeholder", "StopGradient", "Enter", "Exit", "Switch", "Merge")

_FOR_STATIC_GRAPHS = {
    name: getattr(optimizer, name)
    for name in ("TransposeOptimizer", "ConstFoldOptimizer", "IdentityOptimizer", "BackToBackOptimizer")
}

_serials = itertools.count()


def _serial(node: Any) -> int:
    return node.__dict__.setdefault("_serial", next(_serials))


# tf2onnx walks sets of nodes, which by default hash by address. The order of a walk decides the names that it
# makes up, which of two equal constants stays, and where a Transpose ends up.
tf2onnx_graph.Node.__hash__ = _serial

# Its search for functions first translates the whole graph, and throws that away.
_resolve_functions = tfonnx.resolve_functions
tfonnx.resolve_functions = lambda graph: _resolve_functions(graph) if graph._functions else []


@tf_op(["Erfc", "Expm1", "Log1p"])
class SpeltOut:
    """This spells out operations that tf2onnx lacks, such as the Erfc of an exact GELU.

    tf2onnx finds a handler by its decorator, and the method by the lowest opset in its name.
    """

    @classmethod
    def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
        x, dtype = node.input[0], utils.map_onnx_to_numpy_type(graph.get_dtype(node.output[0]))
        one = graph.make_const(utils.make_name("one"), np.array(1, dtype)).output[0]

        def op(kind: str, *inputs: str) -> str:
            return str(graph.make_node(kind, list(inputs), op_name_scope=node.name).output[0])

        if node.type == "Erfc":
            node.type, inputs = "Sub", [one, op("Erf", x)]
        elif node.type == "Expm1":
            node.type, inputs = "Sub", [op("Exp", x), one]
        else:
            node.type, inputs = "Log", [op("Add", x, one)]
        graph.replace_inputs(node, inputs)


def convert(
    graph_def: GraphDef, inputs: Sequence[str], outputs: Sequence[str], nchw: Collection[str], static: bool
) -> Any:
    """The ONNX model, with its ends in this order. Inputs in `nchw` are taken in that layout.

    A `static` graph has no loops and no arithmetic on shapes, so it needs few of tf2onnx's optimisers.
    """
    simplified = optimised(graph_def, [*inputs, *outputs], ["constfold", "function", "dependency"])
    try:
        translated = _translate(simplified, inputs, outputs, nchw)
        try:
            translated = optimizer.optimize_graph(translated, False, _FOR_STATIC_GRAPHS if static else None)
        except Exception:
            # That left the graph half rewritten. This way is slower: it copies it before each optimiser.
            translated = optimizer.optimize_graph(_translate(simplified, inputs, outputs, nchw), True)
        model = translated.make_model("")
    except Exception as error:  # tf2onnx's errors share no narrower base
        raise EngineryError(
            f"tf2onnx cannot convert the graph: {first_line(error)}",
            "The log names the node. Name earlier tensors in `outputs`, or later ones in `inputs`.",
        ) from error
    _refuse_unconverted(model, simplified)
    return model


def _translate(
    graph_def: GraphDef, inputs: Sequence[str], outputs: Sequence[str], nchw: Collection[str]
) -> Any:
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
        # An output may be an input too, or be listed under two names.
        copies = [tf.identity(graph.get_tensor_by_name(tensor), "output").name for tensor in outputs]
        translated = tfonnx.process_tf_graph(
            graph, opset=OPSET, input_names=list(inputs), output_names=copies, inputs_as_nchw=list(nchw)
        )
    # Or the optimiser of Transposes folds the kernels' Reshapes, and sorts the whole graph after each.
    return optimizer.ConstFoldOptimizer().optimize(translated, 0)


def _onnx_nodes(graph: Any) -> list[Any]:
    bodies = [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
    return [*graph.node, *(node for body in bodies for node in _onnx_nodes(body))]


def _refuse_unconverted(model: Any, graph_def: GraphDef) -> None:
    """tf2onnx only logs an operation that it doesn't know, and leaves it in the graph."""
    ops = {node.name: node.op for node in every_node(graph_def)}
    unknown: dict[str, str] = {}
    for node in _onnx_nodes(model.graph):
        if node.domain or not onnx.defs.has(node.op_type):
            unknown.setdefault(ops.get(node.name, node.op_type), short_name(node.name))
    if unknown:
        listed = ", ".join(f"{op} (at '{name}')" for op, name in sorted(unknown.items()))
        raise EngineryError(
            f"ONNX has no counterpart of {listed}.",
            "Cut the graph around them with `inputs` and `outputs`, or replace them in the model.",
        )


def layer_tensors(
    graph_def: GraphDef, inputs: Sequence[str], model: Any, layers: Mapping[str, str]
) -> dict[str, str]:
    """Each layer → the ONNX tensor that holds its result, or that of the node it was fused into.

    Where the format has no `layers`, each operation is one.
    """
    homes = {node.name: node.output[0] for node in model.graph.node}
    homes.update((node_name(name), name) for node in model.graph.node for name in node.output[::-1] if name)
    index = GraphIndex(graph_def)
    computed = index.downstream(inputs)
    nodes = [node for node in index.upstream(index.nodes).values() if node.name in computed]
    for node in reversed(nodes):
        fused_into = [homes[each.name] for each in index.readers[node.name] if each.name in homes]
        if node.name not in homes and node.op not in _NOT_LAYERS and len(fused_into) == 1:
            homes[node.name] = fused_into[0]
    for node in nodes:
        copied = [name for name in map(node_name, operands(node)) if name in homes and name in computed]
        if copied:
            homes.setdefault(node.name, homes[copied[0]])
    layers = layers or {short_name(node.name): node.name for node in nodes if node.op not in _NOT_LAYERS}
    return {layer: homes[name] for layer, name in layers.items() if name in homes}
