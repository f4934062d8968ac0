"""This module folds batch normalisation into the convolution ahead of it.

Cleanup would do it too, but tf2onnx's time grows faster than its graph, and these are most of the nodes.
"""

from __future__ import annotations

import numpy as np

from converters.tensorflow.ssd.structure import CONVOLUTIONS
from converters.tensorflow.wiring import GraphDef, node_name
from converters.tensorflow.worker.graph_index import GraphIndex, add_constant, rewrite, stored_array
from converters.tensorflow.worker.pins import uses_batch_statistics


def fold_batch_norms(graph_def: GraphDef, results: list[str]) -> None:
    index = GraphIndex(graph_def)
    for norm in index.of_type("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"):
        conv = index.node(norm.input[0])
        private = len(index.readers[conv.name]) == 1 and conv.name not in map(node_name, results)
        if conv.op not in CONVOLUTIONS or not private or uses_batch_statistics(norm):
            continue
        constants = [index.node(tensor) for tensor in (conv.input[1], *norm.input[1:])]
        if any(node.op != "Const" for node in constants) or norm.attr["data_format"].s == b"NCHW":
            continue
        kernel, scale, offset, mean, variance = map(stored_array, constants)
        epsilon = norm.attr["epsilon"].f if "epsilon" in norm.attr else 1e-4
        gain = scale / np.sqrt(variance.astype(np.float64) + epsilon)
        # A depthwise kernel's last two axes together are its output channels.
        per_output = gain if conv.op == "Conv2D" else gain.reshape(kernel.shape[2:])
        folded, bias = (kernel * per_output).astype(kernel.dtype), (offset - mean * gain).astype(kernel.dtype)
        conv.input[1] = add_constant(graph_def, conv.name + "/folded", folded)
        inputs = [norm.input[0], add_constant(graph_def, norm.name + "/bias", bias)]
        rewrite(norm, "BiasAdd", inputs, T=conv.attr["T"].type)
