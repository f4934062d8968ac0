"""This module replaces what only training feeds with the constants of inference."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from converters.errors import EngineryError
from converters.tensorflow.messages import Pin
from converters.tensorflow.wiring import GraphDef, NodeDef, every_node, operands, short_name
from converters.tensorflow.worker.branches import IFS, SWITCHES, condition_of, without_dead_branches
from converters.tensorflow.worker.graph_index import PLACEHOLDERS, GraphIndex, make_constant, pruned, rewrite

_RANDOM = ("RandomUniform", "RandomStandardNormal", "TruncatedNormal", "Multinomial", "RandomUniformInt")
_SAYS_TRAINING = re.compile(r"(?<![a-z])(?<!no_)(?<!not_)(is|in)?train|learning_phase", re.IGNORECASE)
_TESTS = ("Equal", "NotEqual", "Greater", "Less")


class _Dropout(NamedTuple):
    mask: NodeDef
    probability: str
    idle_at: float
    """The probability at which it drops nothing: 1 for a share kept, 0 for a rate."""


def pinned(
    graph_def: GraphDef, keep: Sequence[str], asked: Mapping[str, np.ndarray], inputs: Collection[str]
) -> tuple[GraphDef, list[Pin]]:
    """The graph of inference. `asked` holds the config's pins, and `inputs` the nodes that stay open."""
    pins = [Pin(tensor, value, "as the config asks") for tensor, value in asked.items()]
    graph_def = _applied(graph_def, keep, pins)
    while True:
        index = GraphIndex(graph_def)
        free = [node for node in index.of_type(*PLACEHOLDERS) if node.name not in inputs and _is_scalar(node)]
        found = (
            _training_switch(graph_def, keep, index, node) or _dropout_rate(index, node) for node in free
        )
        pin = next(filter(None, found), None)
        if pin is None:
            break
        pins.append(pin)
        graph_def = _applied(graph_def, keep, [pin])
    fed = index.downstream([*index.nodes.keys() & inputs, *(n.name for n in index.of_type("Placeholder"))])
    for node in index.of_type("PlaceholderWithDefault"):
        if node.name not in inputs:
            if node.name not in fed:
                pins.append(Pin(node.name + ":0", index.value(node.name), "since `inputs` does not name it"))
            rewrite(node, "Identity", node.input, T=node.attr["dtype"].type)
    graph_def = without_dead_branches(graph_def, keep)
    _remove_idle_dropouts(GraphIndex(graph_def))
    return pruned(graph_def, keep), pins


def refuse_randomness(graph_def: GraphDef) -> None:
    index = GraphIndex(graph_def)
    for dropout in _dropouts(index):
        raise EngineryError(
            f"The dropout at '{short_name(dropout.mask.name)}' is active, so the graph is one for training.",
            f"Export it for inference, or set source.pin to "
            f"{{{short_name(dropout.probability)}: {dropout.idle_at:g}}}.",
        )
    for node in every_node(graph_def):
        if node.op in _RANDOM:
            raise EngineryError(
                f"'{short_name(node.name)}' draws random numbers, so no export of it could be checked.",
                "Name that tensor under `inputs` to supply the numbers yourself, or name earlier `outputs`.",
            )


def uses_batch_statistics(node: NodeDef) -> bool:
    # The attribute's default is true, and a SavedModel leaves defaults out.
    is_training = "is_training" not in node.attr or node.attr["is_training"].b
    return node.op.startswith("FusedBatchNorm") and is_training


def _applied(graph_def: GraphDef, keep: Sequence[str], pins: Sequence[Pin]) -> GraphDef:
    graph_def = pruned(graph_def, keep)
    values = {pin.tensor: pin.value for pin in pins}
    for node in graph_def.node:
        if node.name + ":0" in values:
            make_constant(node, values[node.name + ":0"], [each for each in node.input if "^" in each])
    return pruned(graph_def, keep) if pins else graph_def


def _is_scalar(node: NodeDef) -> bool:
    """Or of unknown rank, as `tf.placeholder(tf.float32)` is."""
    return all(dim.size == 1 for dim in node.attr["shape"].shape.dim)


def _typed(node: NodeDef, value: Any) -> np.ndarray:
    shape = [1] * len(node.attr["shape"].shape.dim)
    return np.full(shape, value, tf.as_dtype(node.attr["dtype"].type).as_numpy_dtype)


def _training_switch(
    graph_def: GraphDef, keep: Sequence[str], index: GraphIndex, node: NodeDef
) -> Pin | None:
    """Takes the side with less of training on it, whatever the switch is called."""
    dtype = tf.as_dtype(node.attr["dtype"].type)
    if not (dtype.is_bool or dtype.is_integer):
        return None
    reason = "since it switches training on and off"
    sides = [Pin(node.name + ":0", _typed(node, value), reason) for value in (0, 1)]
    conditions = [condition_of(each) for each in index.of_type(*SWITCHES, *IFS)]
    if node.name in index.upstream(conditions):
        off, on = (_training_left(without_dead_branches(_applied(graph_def, keep, [p]), keep)) for p in sides)
        if off != on:
            return sides[on < off]
    # Integers such as `train_ids` are data, unless they are only ever asked whether they are set.
    is_flag = dtype.is_bool or all(map(_gives_truth, index.readers[node.name]))
    return sides[0] if is_flag and _SAYS_TRAINING.search(node.name.split("/")[-1]) else None


def _gives_truth(node: NodeDef) -> bool:
    return node.op in _TESTS or (node.op == "Cast" and tf.as_dtype(node.attr["DstT"].type).is_bool)


def _training_left(graph_def: GraphDef) -> int:
    nodes, signs = every_node(graph_def), (*_RANDOM, "SquaredDifference")
    return sum(
        node.op in signs or node.op.startswith("Assign") or uses_batch_statistics(node) for node in nodes
    )


def _dropout_rate(index: GraphIndex, node: NodeDef) -> Pin | None:
    fed = [each for each in _dropouts(index) if node.name in index.upstream([each.probability])]
    for value in (1, 0) if fed else ():
        given = {node.name: _typed(node, value)}
        if all(_is_idle(index, each, given) for each in fed):
            return Pin(node.name + ":0", given[node.name], "which turns dropout off")
    return None


def _is_idle(index: GraphIndex, dropout: _Dropout, given: Mapping[str, Any] | None = None) -> bool:
    return bool(np.all(index.value(dropout.probability, given) == dropout.idle_at))


def _dropouts(index: GraphIndex) -> list[_Dropout]:
    """Up to TensorFlow 1.13 the mask is `floor(keep + noise)`; since then, `noise >= rate`."""

    def is_noise(tensor: str) -> bool:
        node = index.node(tensor)
        return node.op == "RandomUniform" or (node.op in ("Add", "AddV2", "Mul") and is_noise(node.input[0]))

    found = []
    for node in index.of_type("Floor", "GreaterEqual"):
        pair = operands(index.node(node.input[0]) if node.op == "Floor" else node)
        others = [tensor for tensor in pair if not is_noise(tensor)]
        if len(pair) == 2 and len(others) == 1:
            found.append(_Dropout(node, others[0], float(node.op == "Floor")))
    return found


def _remove_idle_dropouts(index: GraphIndex) -> None:
    for dropout in _dropouts(index):
        if _is_idle(index, dropout):
            mask, same = dropout.mask, [dropout.probability] * 2
            # Still computed from the probability, so that inside a loop it stays in that loop's frame.
            op, inputs = ("Identity", same[:1]) if mask.op == "Floor" else ("Equal", same)
            rewrite(mask, op, inputs, T=mask.attr["T"].type)
