"""This module turns variables into constants."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf

from converters.errors import EngineryError
from converters.tensorflow.wiring import GraphDef, every_node, node_name, short_name
from converters.tensorflow.worker.graph_files import VARIABLES
from converters.tensorflow.worker.graph_index import GraphIndex, make_placeholder, pruned
from converters.tensorflow.worker.network import first_line, foreign_weights

_WRITES = ("Assign", "ScatterUpdate", "ResourceScatter")
_COPIES = 16
"""About how many copies of a graph TensorFlow and tf2onnx hold at once."""


def frozen(
    graph_def: GraphDef, keep: Sequence[str], original: Any, most_bytes: int
) -> tuple[GraphDef, dict[str, np.ndarray]]:
    """The graph, and the weights that did not fit in it, by the placeholder that stands for each.

    A GraphDef cannot pass 2 GB, so of a model beyond `most_bytes` the largest weights stay outside.
    """
    variables = GraphIndex(graph_def).of_type(*VARIABLES)
    if not variables:
        return graph_def, {}
    _refuse_state(graph_def)
    values = _read(variables, original)
    outside = {}
    total = sum(value.nbytes for value in values.values())
    excess = total - most_bytes // _COPIES if total > most_bytes else 0
    for name in sorted(values, key=lambda name: (-values[name].nbytes, name)):
        if excess > 0:
            excess -= values[name].nbytes
            outside[name] = values[name]
            values[name] = np.zeros([1] * values[name].ndim, values[name].dtype)

    def run(tensors: Sequence[str]) -> list[np.ndarray]:
        """Answers for a session, which is how TensorFlow's freezer asks for the variables."""
        return [
            values[name if name in values else name.rsplit("/", 2)[0]] for name in map(node_name, tensors)
        ]

    freeze = tf.compat.v1.graph_util.convert_variables_to_constants
    graph_def = freeze(SimpleNamespace(run=run), graph_def, [node_name(tensor) for tensor in keep])
    for node in graph_def.node:
        if node.name in outside:
            make_placeholder(node, outside[node.name].dtype.name, outside[node.name].shape)
    _mend_gathers(graph_def)
    return pruned(graph_def, keep), {name + ":0": value for name, value in outside.items()}


def _read(variables: Sequence[Any], original: Any) -> dict[str, np.ndarray]:
    names = [node.name for node in variables]
    try:
        values = dict(zip(names, original.read_variables(names)))
    except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError) as error:
        raise EngineryError(
            f"The checkpoint leaves a variable of the network without a value: {first_line(error)}",
            "Save it with a saver that covers all the variables.",
        ) from error
    for node in variables:
        declared, stored = tf.TensorShape(node.attr["shape"].shape), values[node.name].shape
        # TensorFlow restores a resource variable from a value of any shape.
        if node.op == "VarHandleOp" and not declared.is_compatible_with(stored):
            reason = f"'{node.name}' is {declared}, but its value is {stored}."
            raise foreign_weights("the checkpoint", reason)
    return values


def _refuse_state(graph_def: GraphDef) -> None:
    for node in every_node(graph_def):
        if node.op.startswith(_WRITES):
            raise EngineryError(
                f"'{short_name(node.name)}' changes a variable on every run, but an engine keeps no state.",
                "Export the model for inference. Make a recurrent state an input and an output.",
            )


def _mend_gathers(graph_def: GraphDef) -> None:
    """Inside a function, the freezer leaves an embedding lookup expecting a variable."""
    for node in every_node(graph_def):
        if node.op == "ResourceGather":
            node.op = "Gather"
            node.attr["Tparams"].type = node.attr.pop("dtype").type
            node.attr.pop("batch_dims", None)
