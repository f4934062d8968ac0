"""This module replaces function calls with their bodies, and runs TensorFlow's other graph optimisers."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf
from tensorflow.python.grappler import tf_optimizer

from converters.tensorflow.wiring import GraphDef, every_node
from converters.tensorflow.worker.graph_index import pruned

_CONTROL_FLOW = ("If", "StatelessIf", "While", "StatelessWhile", "Case", "StatelessCase")


def inlined(graph_def: GraphDef, keep: Sequence[str], *, flatten_loops: bool = False) -> GraphDef:
    """`flatten_loops` also spells While and If as TF1 does, which brings their bodies into the graph."""
    if not graph_def.library.function:
        return graph_def
    graph_def = pruned(graph_def, keep)
    for node in every_node(graph_def):
        if node.op in _CONTROL_FLOW:
            node.attr["_lower_using_switch_merge"].b = flatten_loops
    for function in graph_def.library.function:
        # Marks a Keras RNN that may be swapped for cuDNN's, and keeps it from being inlined.
        function.attr.pop("api_implements", None)
    return optimised(graph_def, keep, ["function"])


def optimised(graph_def: GraphDef, keep: Sequence[str], optimisers: Sequence[str]) -> GraphDef:
    meta_graph = tf.compat.v1.MetaGraphDef(graph_def=graph_def)
    meta_graph.collection_def["train_op"].node_list.value.extend(keep)
    config = tf.compat.v1.ConfigProto()
    options = config.graph_options.rewrite_options
    options.optimizers.extend(optimisers)
    options.min_graph_nodes = -1
    options.function_optimization = options.AGGRESSIVE
    if hasattr(options, "experimental_disable_folding_quantization_emulation"):
        options.experimental_disable_folding_quantization_emulation = True
    # The optimisers leave the nodes in an order that changes from run to run.
    return pruned(tf_optimizer.OptimizeGraph(config, meta_graph), keep)
