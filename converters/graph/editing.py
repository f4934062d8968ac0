"""This module reads and changes a node's inputs, and adds nodes.

New nodes get stable, unique names, and the spelling of the graph's own opset.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from converters.errors import Unsupported
from converters.graph.names import values_in

Operand = ir.Value | np.ndarray | np.generic | float | Sequence[float] | None

_AXES_BECAME_AN_INPUT = {"Squeeze": 13, "Unsqueeze": 13, "ReduceSum": 13}
_OTHER_REDUCTIONS = 18


def input_of(node: ir.Node, index: int) -> ir.Value | None:
    """An input that may be left out."""
    return node.inputs[index] if index < len(node.inputs) else None


def required(node: ir.Node, index: int = 0) -> ir.Value:
    """An input that the operator must have."""
    value = node.inputs[index]
    assert value is not None
    return value


def set_input(node: ir.Node, index: int, value: ir.Value | None) -> None:
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)


def settings_of(node: ir.Node, *without: str) -> dict[str, Any]:
    """A node's attributes, to pass on to a new node."""
    return {name: attribute for name, attribute in node.attributes.items() if name not in without}


def constant_of(value: ir.Value | None) -> np.ndarray | None:
    """What an initializer or a Constant node holds; None for anything computed."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def integers(node: ir.Node, name: str, index: int) -> list[int] | None:
    """A setting that is an attribute in some opsets and a constant input in others."""
    if attribute := node.attributes.get(name):
        return list(attribute.as_ints()) if attribute.type == ir.AttributeType.INTS else [attribute.as_int()]
    constant = constant_of(input_of(node, index))
    return None if constant is None else [int(item) for item in constant.flat]


def fixed_integers(node: ir.Node, name: str, index: int) -> list[int]:
    """Such a setting, for a rule that must know it. Empty if it is left out."""
    values = integers(node, name, index)
    if values is None and input_of(node, index) is not None:
        raise Unsupported(f"computes its {name} while the graph runs")
    return values or []


def names_in(graph: ir.Graph) -> set[str]:
    """The name of every node and tensor, in subgraphs too."""
    scopes = (graph, *graph.subgraphs())
    return {name for scope in scopes for each in (*scope, *values_in(scope)) if (name := each.name)}


def unique_name(wanted: str, taken: set[str]) -> str:
    """`wanted`, numbered if it is taken. The result is added to `taken`."""
    name, number = wanted, 1
    while name in taken:
        number += 1
        name = f"{wanted}_{number}"
    taken.add(name)
    return name


def swap_names(one: ir.Value, other: ir.Value) -> None:
    ir.convenience.rename_values([one, other], [other.name or "", one.name or ""])


def replace_value(old: ir.Value, new: ir.Value) -> None:
    """Makes the fresh tensor `new` take over the readers and the name of `old`.

    Keeping the name keeps the graph's outputs and `Interface.layers` true.
    """
    new.type, new.shape = new.type or old.type, old.shape if new.shape is None else new.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    swap_names(old, new)


def replace_output(old: ir.Value, new: ir.Value) -> None:
    """Makes the fresh tensor `new` the graph's output in place of `old`, whose other readers keep it."""
    assert old.graph is not None
    outputs = old.graph.outputs
    new.type = new.type or old.type
    outputs[outputs.index(old)] = new
    swap_names(old, new)


class Builder:
    """A builder appends nodes to a graph, or inserts them ahead of the node `before`.

    An operand may be a NumPy array, or Python numbers: ints become int64 and floats float32.
    """

    def __init__(
        self,
        graph: ir.Graph,
        prefix: str,
        *,
        before: ir.Node | None = None,
        opset: int | None = None,
        taken: set[str] | None = None,
    ) -> None:
        self.graph = graph
        self.prefix = prefix
        self.before = before
        self.opset = opset or graph.opset_imports[""]
        self.taken = names_in(graph) if taken is None else taken

    def at(self, node: ir.Node, prefix: str | None = None) -> "Builder":
        """A builder for just ahead of `node`, in whichever subgraph. It spares a new scan of the names."""
        assert node.graph is not None
        prefix = prefix or node.name or self.prefix
        return Builder(node.graph, prefix, before=node, opset=self.opset, taken=self.taken)

    def subgraph(self, name: str, inputs: Iterable[ir.Value] = ()) -> "Builder":
        """A builder for the body of a Loop or an If. Its `graph` is the attribute's value."""
        body = ir.Graph(list(inputs), [], nodes=[], name=self.name(name))
        return Builder(body, body.name or name, opset=self.opset, taken=self.taken)

    def name(self, hint: str) -> str:
        return unique_name(f"{self.prefix}/{hint}", self.taken)

    def node(
        self, op_type: str, *inputs: Operand, outputs: int = 1, domain: str = "", **attributes: Any
    ) -> ir.Node:
        operands = [each if isinstance(each, ir.Value | None) else self.constant(each) for each in inputs]
        name = self.name(op_type)
        results = [ir.Value(name=unique_name(f"{name}_out{index}", self.taken)) for index in range(outputs)]
        node = ir.node(op_type, operands, attributes, domain=domain, outputs=results, name=name)
        self.add(node)
        return node

    def add(self, node: ir.Node) -> None:
        if self.before is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self.before, node)

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        """The result of a new node with one output."""
        return self.node(op_type, *inputs, **attributes).outputs[0]

    def rebuilt(self, node: ir.Node, *inputs: Operand, without: str = "", **new: Any) -> Sequence[ir.Value]:
        """The results of the same operator, on other inputs if any are given, and with other attributes."""
        given = settings_of(node, without) | new
        return self.node(node.op_type, *(inputs or node.inputs), outputs=len(node.outputs), **given).outputs

    def constant(self, values: Any) -> ir.Value:
        """A Constant node, which unlike an initializer may stand in a function."""
        array = np.asarray(values)
        if not isinstance(values, np.ndarray | np.generic):
            array = array.astype({"f": np.float32, "i": np.int64}.get(array.dtype.kind, array.dtype))
        tensor = ir.Tensor(array) if array.dtype.kind in "fiub" else ir.tensor(array)  # which is slow
        value = self.op("Constant", value=tensor)
        value.dtype, value.shape = tensor.dtype, ir.Shape(array.shape)
        return value

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        result = self.op("Cast", value, to=int(dtype))
        result.dtype, result.shape = dtype, None if value.shape is None else value.shape.copy()
        return result

    def as_type(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """A cast, unless the tensor is known to have the type."""
        return value if value.dtype == dtype else self.cast(value, dtype)

    def along(self, op_type: str, value: Operand, axes: Sequence[int], **attributes: Any) -> ir.Value:
        """Squeeze, Unsqueeze or a reduction: `axes` is an attribute in old opsets and an input in new."""
        if self.takes_axes_as_input(op_type):
            return self.op(op_type, value, list(axes), **attributes)
        return self.op(op_type, value, axes=list(axes), **attributes)

    def takes_axes_as_input(self, op_type: str) -> bool:
        return self.opset >= _AXES_BECAME_AN_INPUT.get(op_type, _OTHER_REDUCTIONS)

    def from_start(self, indices: ir.Value, sizes: Operand) -> ir.Value:
        """These int64 indices, with those that count from the end counted from the start."""
        return self.op("Where", self.op("Less", indices, 0), self.op("Add", indices, sizes), indices)

    def remainder(self, value: ir.Value, divisor: ir.Value) -> ir.Value:
        """Of integers, with the sign of `value`. TensorRT has Mod only from 8.5."""
        return self.op("Sub", value, self.op("Mul", self.op("Div", value, divisor), divisor))

    def slice(self, value: ir.Value, axis: int, start: int, end: int) -> ir.Value:
        return self.op("Slice", value, [start], [end], [axis])


def splice(build: Builder, body: ir.Graph, inputs: Sequence[ir.Value]) -> list[ir.Value]:
    """Adds a copy of a graph, such as a branch or a loop's body, fed by `inputs`. Returns its outputs."""
    copy = body.clone(allow_outer_scope_values=True)
    weights = list(copy.initializers.values())
    constants = [build.constant(constant_of(weight)) for weight in weights]
    stand_ins = dict(zip([*copy.inputs, *weights], [*inputs, *constants], strict=True))
    outputs = [stand_ins.get(value, value) for value in copy.outputs]
    copy.outputs.clear()
    for old, new in stand_ins.items():
        old.replace_all_uses_with(new)
    for scope in (copy, *copy.subgraphs()):
        for value in (*scope.inputs, *scope.initializers.values()):
            value.name = build.name(value.name or "input")
        for node in scope:
            node.name = build.name(node.name or node.op_type)
            for value in node.outputs:
                value.name = value.name and build.name(value.name)
    for node in list(copy):
        copy.remove(node)
        build.add(node)
    return outputs
