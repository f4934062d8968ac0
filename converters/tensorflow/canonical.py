"""This module gives tf2onnx's graph names that depend on the model alone."""

import re
from collections.abc import Sequence

import onnx_ir as ir

from converters.graph.editing import unique_name

_CALL_SCOPES = re.compile(r"(Func/)?((Stateful)?PartitionedCall(_\d+)?/)+")
_COUNTERS = re.compile(r"__\d+|:0$")


def make_canonical(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Names the ends as given, and everything else tidily, in the order of the nodes."""
    graph = model.graph
    ends = dict(zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True))
    tensors: set[str] = set()
    names = {value: unique_name(name, tensors) for value, name in ends.items()}
    nodes: set[str] = set()
    for scope in (graph, *graph.subgraphs()):
        scope.name, scope.doc_string = "main" if scope is graph else "body", None
        for node in scope:
            node.name = unique_name(tidy_name(node.name) or node.op_type, nodes)
        read = (value for node in scope for value in node.inputs if value and value.is_initializer())
        made = (value for node in scope for value in node.outputs if value.name)
        for value in (*scope.inputs, *made, *read, *scope.initializers.values()):
            if value not in names:
                names[value] = unique_name(tidy_name(value.name), tensors)
    ir.convenience.rename_values(list(names), list(names.values()))
    for scope in (graph, *graph.subgraphs()):
        ordered = sorted(scope.initializers.items(), key=lambda item: item[0])
        scope.initializers.clear()
        scope.initializers.update(ordered)
    model.doc_string = None
    for domain in set(model.opset_imports) - {""}:
        del model.opset_imports[domain]


def tidy_name(name: str | None) -> str:
    """Without `:0`, the scopes of inlined calls, and the counters that tf2onnx appends."""
    return _COUNTERS.sub("", _CALL_SCOPES.sub("", name or ""))
