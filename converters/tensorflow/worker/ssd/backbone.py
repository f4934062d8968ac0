"""This module copies an SSD's backbone and predictors into a graph of their own, for any batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from converters.errors import Unsupported
from converters.tensorflow.ssd.measuring import Ssd
from converters.tensorflow.wiring import GraphDef, NodeDef, node_name, operands, short_name
from converters.tensorflow.worker.graph_index import (
    GraphIndex,
    add_constant,
    make_placeholder,
    pruned,
    rewrite,
)
from converters.tensorflow.worker.ssd.batch_norm import fold_batch_norms

PICTURE = "picture:0"
"""The resized and normalised batch."""

_REPEATING = ("Pack", "Reshape", "Mul", "Tile", "Identity")


def cut_backbone(index: GraphIndex, ssd: Ssd, results: Sequence[str]) -> GraphDef:
    """The graph from `PICTURE` to `results`.

    With the picture's size settled, whatever does not depend on its values is a constant.
    """
    entry, resizer = ssd.source.cuts.entry, ssd.resizer
    active = index.downstream([entry]) - {node_name(entry)}

    def inward(node: NodeDef) -> list[str]:
        return [tensor for tensor in operands(node) if node_name(tensor) in active]

    nodes = list(index.upstream(results, inward).values())
    for node in nodes:
        if node.op in ("Switch", "Merge", "Enter"):
            raise Unsupported(f"its backbone branches or loops, at '{short_name(node.name)}'")
    read = {tensor for node in nodes for tensor in operands(node)} - {entry}
    fixed = sorted(tensor for tensor in read if node_name(tensor) not in active)
    reshapes = {node.name + ":0": _repeated(index, node, inward) for node in nodes if node.op == "Reshape"}
    fetched = sorted({*fixed, *reshapes, *reshapes.values()})
    values = dict(zip(fetched, ssd.evaluate(fetched)))

    graph_def = tf.compat.v1.GraphDef(versions={"producer": tf.version.GRAPH_DEF_VERSION})
    shape = [None, *resizer.canvas, len(resizer.offset)]
    make_placeholder(graph_def.node.add(name=node_name(PICTURE)), "float32", shape)
    renamed = {entry: PICTURE, **{tensor: tensor.replace(":", "/value_") for tensor in fixed}}
    for tensor in fixed:
        add_constant(graph_def, renamed[tensor], values[tensor])
    for node in nodes:
        inputs = [renamed.get(tensor, tensor) for tensor in operands(node)]
        copy = graph_def.node.add(name=node.name, op=node.op, input=inputs)
        for key in node.attr:
            if not key.startswith("_"):  # such as shapes that were inferred for a batch of one
                copy.attr[key].CopyFrom(node.attr[key])
        if node.op == "Reshape":
            _free_batch(graph_def, copy, values, reshapes[node.name + ":0"])
    fold_batch_norms(graph_def, list(results))
    return pruned(graph_def, results)


def _repeated(index: GraphIndex, reshape: NodeDef, inward: Callable[[NodeDef], list[str]]) -> str:
    """The tensor whose elements a Reshape's result may only repeat."""
    tensor, node = reshape.name + ":0", reshape
    while node.op in _REPEATING and len(set(inward(node))) == 1:
        tensor = inward(node)[0]
        node = index.node(tensor)
    return tensor


def _free_batch(graph_def: GraphDef, reshape: NodeDef, values: Mapping[str, np.ndarray], source: str) -> None:
    """An FPN upsamples by stacking copies in six dimensions. A Resize does that with no change of layout."""
    result, small = values[reshape.name + ":0"], values[source]
    if _is_upsampled(result, small):
        op, target = "ResizeNearestNeighbor", result.shape[1:3]
    else:
        op, source, target = "Reshape", reshape.input[0], (-1, *result.shape[1:])
    argument = add_constant(graph_def, reshape.name + "/target", np.array(target, np.int32))
    rewrite(reshape, op, [source, argument], T=reshape.attr["T"].type)


def _is_upsampled(large: np.ndarray, small: np.ndarray) -> bool:
    if large.ndim != 4 or small.ndim != 4 or large.size <= small.size or small.min() == small.max():
        return False
    down, across = (large.shape[axis] // small.shape[axis] for axis in (1, 2))
    return np.array_equal(large, small.repeat(down, axis=1).repeat(across, axis=2))
