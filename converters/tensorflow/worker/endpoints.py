"""This module finds a graph's inputs and outputs, and resolves the names that the config gives."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from converters.errors import EngineryError, suggest
from converters.frontends.declared import wrong_output
from converters.tensorflow.wiring import SHAPE_READERS, NodeDef, node_name, short_name
from converters.tensorflow.worker.graph_index import PLACEHOLDERS, GraphIndex

FEEDERS = ("IteratorGetNext", "QueueDequeueV2", "QueueDequeueManyV2", "QueueDequeueUpToV2")

_NEVER_A_RESULT = (*PLACEHOLDERS, *SHAPE_READERS, "Switch", "RefSwitch", "Exit", "NextIteration")
_LEARNING = ("Apply", "ResourceApply", "SparseApply", "ResourceSparseApply")
_LIKELY_RESULTS = ("Softmax", "Sigmoid", "ArgMax", "Tanh", "Identity", "BiasAdd", "Add", "AddV2")
_PRODUCTS = ("MatMul", "BatchMatMulV2", "Conv2D", "Conv3D", "DepthwiseConv2dNative")
_MOST_NAMED = 12


def resolve(name: str, own: Mapping[str, str], index: GraphIndex) -> str | None:
    """The tensor that a name in the config stands for: a declared one, or any in the graph."""
    if short_name(name) in own:
        return own[short_name(name)]
    wanted, _, port = name.partition(":")
    nodes = [wanted] if wanted in index.nodes else [n for n in index.nodes if short_name(n) == wanted]
    return f"{nodes[0]}:{port or 0}" if len(nodes) == 1 and (port or "0").isdigit() else None


def chosen_outputs(names: Sequence[str], declared: Mapping[str, str], index: GraphIndex) -> dict[str, str]:
    """Name to write → tensor."""
    if not names:
        return dict(declared) or _evident_outputs(index)
    chosen = {}
    for name in names:
        tensor = resolve(name, declared, index)
        if tensor is None:
            own = list(declared) or [node.name for node in _results(index)][:_MOST_NAMED]
            computed = [short_name(node.name) for node in index.nodes.values() if node.op != "Const"]
            raise wrong_output(name, own, own + computed)
        if short_name(name) in chosen:
            raise EngineryError(f"outputs lists '{name}' twice.", "List it once.")
        chosen[short_name(name)] = tensor
    return chosen


def named_inputs(
    names: Iterable[str], declared: Mapping[str, str], index: GraphIndex, key: str
) -> dict[str, str]:
    """Name to write → tensor. Any tensor may be named, which cuts off what lies ahead of it."""
    chosen = {}
    for name in names:
        tensor = resolve(name, declared, index)
        if tensor is None:
            own = list(declared) or [node.name for node in index.of_type(*PLACEHOLDERS, *FEEDERS)]
            own = [each for each in own if not each.startswith("save/")]
            raise EngineryError(f"{key}: the model has no input '{name}'.", suggest(short_name(name), own))
        chosen[short_name(name)] = tensor
    return chosen


def _results(index: GraphIndex) -> list[NodeDef]:
    """What is computed from an input, and read by nothing."""
    # A count comes from a shape alone. So does much that is left over, but nobody gives that a name.
    fed = _fed(index) | (_fed(index, stop_at=()) & {node.name for node in index.of_type("Identity")})
    fed -= index.downstream((node.name for node in index.of_type("Enter")), stop_at=["Exit"])
    awaited = {node_name(name) for node in index.nodes.values() for name in node.input if name[:1] == "^"}
    unread = {name for name in fed - awaited if not index.readers[name]}
    return [node for node in index.nodes.values() if node.name in unread and _is_result(node, index)]


def _fed(index: GraphIndex, stop_at: Sequence[str] = SHAPE_READERS) -> set[str]:
    feeds = [node.name for node in index.of_type(*PLACEHOLDERS, *FEEDERS) if _holds_data(node)]
    return index.downstream(feeds, stop_at)


def _holds_data(node: NodeDef) -> bool:
    """A scalar is a switch, a rate or a saver's file name."""
    shape = node.attr.get("shape")
    is_switch = "dtype" in node.attr and node.attr["dtype"].type == tf.bool.as_datatype_enum
    return shape is None or bool(shape.shape.dim) or not (is_switch or node.op == "PlaceholderWithDefault")


def _is_result(node: NodeDef, index: GraphIndex) -> bool:
    definition = op_def_registry.get(node.op)
    if node.op == "Identity" and index.node(node.input[0]).op in ("Switch", "RefSwitch"):
        return False
    if definition is None or not definition.output_arg or node.op in _NEVER_A_RESULT:
        return False
    return not (definition.is_stateful or node.op.endswith("Summary") or definition.output_arg[0].is_ref)


def guessed_outputs(index: GraphIndex) -> list[str]:
    """A training graph's last activation that needs no labels. Empty for any other graph."""
    if not _learns(index):
        return []
    products = [node.name for node in index.of_type(*_PRODUCTS) if "gradient" not in node.name]
    forward = index.upstream(products)
    labels = {node.name for node in index.of_type(*PLACEHOLDERS) if _holds_data(node)} - forward.keys()
    computed = (index.downstream(products) & _fed(index)) - index.downstream(labels, stop_at=())
    likely = [node for node in index.of_type(*_LIKELY_RESULTS) if node.name in computed]
    # An ArgMax is mostly there for the accuracy.
    return [node.name for node in likely if node.op != "ArgMax" and "gradient" not in node.name][-1:]


def _learns(index: GraphIndex) -> bool:
    return any(node.op.startswith(_LEARNING) for node in index.nodes.values())


def _evident_outputs(index: GraphIndex) -> dict[str, str]:
    if _learns(index):
        fed = _fed(index)
        likely = [node.name for node in index.of_type(*_LIKELY_RESULTS) if node.name in fed]
        last_forward = [name for name in likely if "gradients" not in name][-_MOST_NAMED:]
        raise EngineryError(
            "This is a training graph, so its outputs are not evident.",
            f"Name them in `outputs`. Likely ones: {', '.join(last_forward)}.",
        )
    results = _results(index)
    if not results:
        raise EngineryError("Nothing in the graph is computed from an input.", "Name `inputs` and `outputs`.")
    return {short_name(node.name): node.name + ":0" for node in results}
