"""This module holds a loaded model, whichever format it came from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from converters.errors import EngineryError
from converters.tensorflow.wiring import GraphDef, every_node

_UNKNOWN_OP_FIXES = {
    "TFLite_Detection_PostProcess": "This graph was exported for TensorFlow Lite. Give the "
    "frozen_inference_graph.pb or the SavedModel of the same checkpoint.",
    "TRTEngineOp": "This graph has been through TF-TRT. Give the model as it was before.",
}


class Runner:
    """This runs a graph as it is written."""

    def __init__(self, graph_def: GraphDef) -> None:
        config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
        # Optimising takes far longer than the few runs that follow, and may change what is fed or fetched.
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
        for node in every_node(graph_def):
            if "config_proto" in node.attr:  # a function call brings its own
                node.attr["config_proto"].s = config.SerializeToString()
        self.graph = tf.Graph()
        with self.graph.as_default():
            try:
                tf.import_graph_def(graph_def, name="")
            except (tf.errors.OpError, ValueError) as error:
                raise _unreadable(graph_def, error) from error
        self._session = tf.compat.v1.Session(graph=self.graph, config=config)

    def run(self, feeds: Mapping[str, Any], fetches: Sequence[str]) -> list[np.ndarray]:
        return [np.asarray(result) for result in self._session.run(list(fetches), dict(feeds))]

    def read_variables(self, names: Sequence[str]) -> list[np.ndarray]:
        tensors = []
        with self.graph.as_default():
            for name in names:
                variable = self.graph.get_operation_by_name(name)
                value = variable.outputs[0]
                if variable.type == "VarHandleOp":
                    value = tf.raw_ops.ReadVariableOp(resource=value, dtype=variable.get_attr("dtype"))
                tensors.append(value.name)
        return self.run({}, tensors)


@dataclass(frozen=True)
class Network:
    """This is a loaded model."""

    graph_def: GraphDef
    original: Any
    """The source itself, the reference of every check: a `Runner`, or its like."""
    inputs: dict[str, str] = field(default_factory=dict)
    """Name → tensor, where the format declares them. An earlier name of one tensor is preferred."""
    outputs: dict[str, str] = field(default_factory=dict)
    layers: dict[str, str] = field(default_factory=dict)
    """Layer → the node of its result, where the format has layers."""
    widened: tuple[str, ...] = ()
    """The layers that were trained in mixed precision, and now compute in float32."""


def first_line(error: Exception) -> str:
    """TensorFlow's errors carry pages of stack trace."""
    lines = [line.strip() for line in str(getattr(error, "message", error)).splitlines() if line.strip()]
    if lines and lines[0].startswith("Graph execution error"):
        lines = [line for line in lines if not line.startswith("[[")][-1:]
    return lines[0][:400] if lines else type(error).__name__


def foreign_weights(file: str, reason: str) -> EngineryError:
    return EngineryError(
        f"The weights in '{file}' belong to another network: {reason}",
        "Use the network and the weights of one training run.",
    )


def _unreadable(graph_def: GraphDef, error: Exception) -> EngineryError:
    functions = {function.signature.name for function in graph_def.library.function}
    for node in every_node(graph_def):
        if node.op not in functions and op_def_registry.get(node.op) is None:
            return EngineryError(
                f"Node '{node.name}' is a {node.op}, which TensorFlow {tf.__version__} does not have.",
                _UNKNOWN_OP_FIXES.get(node.op, "Export the model without it, or name earlier `outputs`."),
            )
    return EngineryError(
        f"TensorFlow {tf.__version__} cannot load the graph: {first_line(error)}",
        "Name an environment with the TensorFlow that wrote it, and tf2onnx, in source.python.",
    )
