"""This module shows an ONNX graph as a flat TF1 graph, so that one search finds an SSD in both."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from converters.graph.editing import constant_of
from converters.graph.structure import subgraphs_of
from converters.tensorflow.wiring import Wiring

_TENSORFLOW_OPS = {
    "Clip": "Minimum",
    "Conv": "Conv2D",
    "Div": "RealDiv",
    "Flatten": "Reshape",
    "Max": "Maximum",
    "Min": "Minimum",
    "ReduceMax": "Max",
    "RoiAlign": "CropAndResize",
    "Split": "Unpack",
    "Unsqueeze": "ExpandDims",
    "Where": "Select",
}
_SAME_NUMBER = ("Identity", "Cast", "Enter", "Switch", "ExpandDims", "Squeeze", "Reshape")


class Step(NamedTuple):
    """This is one result of one node, in the manner of a NodeDef."""

    name: str
    op: str
    input: Sequence[str]


class OnnxView(Wiring):
    """A Loop's body is among the other nodes, behind an Enter for each value that it reads from outside."""

    def __init__(self, model: ir.Model) -> None:
        self._steps: list[Step] = []
        self._names: dict[ir.Value, str] = {}
        self.values: dict[str, ir.Value] = {}
        """By tensor."""
        for value in model.graph.inputs:
            self._add(value, "Placeholder", [])
        self._add_nodes(model.graph, "")
        super().__init__(self._steps)

    def tensor(self, value: ir.Value) -> str:
        if value not in self._names:
            self._add(value, "Const", [])
        return self._names[value] + ":0"

    def value(self, tensor: str, given: Mapping[str, Any] | None = None) -> Any:
        node = self.node(tensor)
        return self.value(node.input[0]) if node.op in _SAME_NUMBER else constant_of(self.values.get(tensor))

    def _add(self, value: ir.Value, op: str, inputs: Sequence[str]) -> None:
        name = (value.name or "").removesuffix(":0").replace(":", "_")
        if not name or f"{name}:0" in self.values:
            name += f"#{len(self._steps)}"
        self._names[value], self.values[f"{name}:0"] = name, value
        self._steps.append(Step(name, op, inputs))

    def _read(self, value: ir.Value, graph: ir.Graph, gate: str) -> str:
        tensor = self.tensor(value)
        if not gate or value.graph is graph:
            return tensor
        self._steps.append(Step(f"{gate}#{len(self._steps)}", gate, [tensor]))
        return self._steps[-1].name + ":0"

    def _add_nodes(self, graph: ir.Graph, gate: str) -> None:
        for node in graph:
            inputs = [self._read(value, graph, gate) if value else "" for value in node.inputs]
            present = [tensor for tensor in inputs if tensor]
            bodies = subgraphs_of(node)
            inner = "Enter" if node.op_type == "Loop" else "Switch"
            for body in bodies:
                for value, start in zip(body.inputs, inputs, strict=False):
                    self._add(value, inner, [start] if start else [])
                self._add_nodes(body, inner)
            for position, value in enumerate(node.outputs):
                # A Loop's body gives its condition first.
                at = position + (inner == "Enter")
                results = [self._read(body.outputs[at], body, inner) for body in bodies]
                op = "Exit" if bodies else _TENSORFLOW_OPS.get(node.op_type, node.op_type)
                self._add(value, op, results or present)
