"""These lowerings rewrite the settings of RNN, GRU and LSTM that the parser refuses, and ReverseSequence."""

from collections.abc import Sequence

import onnx_ir as ir

from converters.graph.editing import Builder, Operand, constant_of, input_of
from converters.graph.operators import RECURRENT
from targets.lowering.indices import counting, sizes_of
from targets.lowering.rewrite import Condition, Results, lowers

_SWAPPED = [1, 0, 2]
_FOR_EACH_DIRECTION = (1, 2, 3, 5, 6, 7)


def _has(attribute: str) -> Condition:
    return lambda target, node: bool(node.attributes.get_int(attribute))


@lowers(*RECURRENT, when=_has("layout"), detail="{op} with the time first, between transposes")
def _time_first(build: Builder, node: ir.Node) -> Results:
    inputs = [
        build.op("Transpose", value, perm=_SWAPPED) if value and index in (0, 5, 6) else value
        for index, value in enumerate(node.inputs)
    ]
    steps, *states = build.rebuilt(node, *inputs, without="layout")
    last = (build.op("Transpose", state, perm=_SWAPPED) for state in states)
    return [build.op("Transpose", steps, perm=[2, 0, 1, 3]), *last]


@lowers("LSTM", when=_has("input_forget"), detail="LSTM's coupled forget gate as weights of its own")
def _uncoupled(build: Builder, node: ir.Node) -> Results:
    """1 - sigmoid(z) is sigmoid(-z). The gates are stored as input, output, forget and cell."""
    if any(name.lower() != "sigmoid" for name in node.attributes.get_strings("activations", ())[::3]):
        return None
    inputs: list[Operand] = list(node.inputs)
    for index in (1, 2, 3, 7):
        if (given := input_of(node, index)) is None:
            continue
        if (fixed := constant_of(given)) is None:
            return None
        gates = fixed.reshape(len(fixed), 2 if index == 3 else 1, 3 if index == 7 else 4, -1).copy()
        gates[:, :, 2] = -gates[:, :, 0]
        inputs[index] = gates.reshape(fixed.shape)
    return build.rebuilt(node, *inputs, without="input_forget")


def has_unlike_directions(node: ir.Node) -> bool:
    activations = list(node.attributes.get_strings("activations") or ())
    half = len(activations) // 2
    return (
        node.attributes.get_string("direction") == "bidirectional"
        and activations[:half] != activations[half:]
    )


@lowers(
    *RECURRENT, when=lambda target, node: has_unlike_directions(node), detail="{op} once for each direction"
)
def _each_direction(build: Builder, node: ir.Node, *, activations: Sequence[str]) -> Results:
    """Which activation an alpha or a beta belongs to depends on their kinds, so those are declined."""
    if node.attributes.get_floats("activation_alpha") or node.attributes.get_floats("activation_beta"):
        return None
    halves, count = [], len(activations) // 2
    for at, direction in enumerate(("forward", "reverse")):
        inputs: list[Operand] = list(node.inputs)
        for index in _FOR_EACH_DIRECTION:
            if (given := input_of(node, index)) is not None:
                fixed = constant_of(given)
                inputs[index] = build.slice(given, 0, at, at + 1) if fixed is None else fixed[at : at + 1]
        own = list(activations[at * count : (at + 1) * count])
        halves.append(build.rebuilt(node, *inputs, direction=direction, activations=own))
    return [
        build.op("Concat", *pair, axis=0 if at else 1) for at, pair in enumerate(zip(*halves, strict=True))
    ]


@lowers("ReverseSequence", before="8.6")
def _reversed(
    build: Builder, node: ir.Node, x: ir.Value, lengths: ir.Value, *, time_axis: int = 0
) -> Results:
    if not (sizes := sizes_of(build, x)):
        return None
    steps = counting(build, sizes[time_axis], len(sizes) - 1 - time_axis)
    ends = build.op("Reshape", lengths, [-1, *[1] * (len(sizes) - 2 + time_axis)])
    mirrored = build.op("Sub", build.op("Sub", ends, 1), steps)
    sources = build.op("Where", build.op("Less", steps, ends), mirrored, steps)
    return [build.op("GatherElements", x, build.op("Expand", sources, build.op("Shape", x)), axis=time_axis)]
