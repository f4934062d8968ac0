"""Any other operator that ONNX defines as a function of simpler ones, such as Attention: its definition."""

from functools import cache
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.serde import deserialize_attribute

from converters.graph.editing import Builder, constant_of, input_of, settings_of
from targets.catalogue.operators import operators_of
from targets.lowering.rewrite import Results, Rewrite, Target


def _definition(node: ir.Node, opset: int) -> onnx.FunctionProto | None:
    if not onnx.defs.has(node.op_type, opset):
        return None
    schema: Any = onnx.defs.get_schema(node.op_type, opset)  # its stubs lack the function bodies
    if versions := [each for each in schema.context_dependent_function_opset_versions if each <= opset]:
        types = [
            onnx.helper.make_tensor_type_proto(value.dtype or 0, _dims(value)) if value else onnx.TypeProto()
            for value in node.inputs
        ]
        body = schema.get_context_dependent_function_with_opset_version(
            max(versions),
            ir.serde.serialize_node(node).SerializeToString(),
            [each.SerializeToString() for each in types],
        )
    elif versions := [each for each in schema.function_opset_versions if each <= opset]:
        body = schema.get_function_with_opset_version(max(versions))
    else:
        return None
    proto = onnx.FunctionProto.FromString(body)
    return proto if proto.node else None


def _dims(value: ir.Value) -> list[int | None] | None:
    return None if value.shape is None else [size if isinstance(size, int) else None for size in value.shape]


@cache
def defaults_of(op_type: str, opset: int) -> dict[str, ir.Attr]:
    attributes = onnx.defs.get_schema(op_type, opset).attributes.values()
    return {
        each.name: deserialize_attribute(each.default_value) for each in attributes if each.default_value.type
    }


def _expanded(build: Builder, node: ir.Node) -> Results:
    function = _definition(node, build.opset)
    if function is None or any(each.HasField("g") for step in function.node for each in step.attribute):
        return None
    given = defaults_of(node.op_type, build.opset) | settings_of(node)
    values = dict(zip(function.input, node.inputs, strict=False))
    for step in function.node:
        attributes: dict[str, Any] = {
            each.name: ir.Attr(each.name, source.type, source.value)
            for each in step.attribute
            if (
                source := given.get(each.ref_attr_name) if each.ref_attr_name else deserialize_attribute(each)
            )
        }
        made = build.node(step.op_type, *map(values.get, step.input), outputs=len(step.output), **attributes)
        values.update((name, value) for name, value in zip(step.output, made.outputs, strict=True) if name)
    return [values.get(name) for name in function.output]


def _is_defined(target: Target, node: ir.Node) -> bool:
    """TensorRT builds its own Attention only where it has a fused kernel for the GPU, types and sizes."""
    return not node.domain and (target.lacks(node) or node.op_type == "Attention")


def _computed_constants(target: Target, node: ir.Node) -> list[int]:
    restrictions = operators_of(target.platform).restrictions.get(node.op_type, ())
    indices = (index for restriction in restrictions for index in restriction.constant)
    return [index for index in indices if (value := input_of(node, index)) and constant_of(value) is None]


def _with_constants(build: Builder, node: ir.Node) -> Results:
    """A definition computes its axes and sizes from shapes, where the parser may want them written out."""
    known = [value and constant_of(value) is None and "const_value" in value.meta for value in node.inputs]
    if not any(known):
        return None
    inputs = [
        value.meta["const_value"] if value and fixed else value
        for value, fixed in zip(node.inputs, known, strict=True)
    ]
    return build.node(node.op_type, *inputs, outputs=len(node.outputs), **settings_of(node)).outputs


REWRITES = (
    Rewrite(None, _expanded, _is_defined, "{op} as its definition in ONNX"),
    Rewrite(
        None,
        _with_constants,
        lambda target, node: bool(_computed_constants(target, node)),
        "{op}'s computed inputs as constants",
    ),
)
