"""These lowerings replace an operator that ONNX defines as a function of simpler ones by that definition."""

from functools import cache
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.serde import deserialize_attribute

from converters.graph.editing import Builder, constant_of, input_of, settings_of
from converters.graph.shapes import fixed_sizes
from targets.lowering.rewrite import Results, Target, lowers
from targets.tracing.annotation import traced_constant


def _definition(node: ir.Node, opset: int) -> onnx.FunctionProto | None:
    if not onnx.defs.has(node.op_type, opset):
        return None
    schema: Any = onnx.defs.get_schema(node.op_type, opset)  # its stubs lack the function bodies
    if versions := [each for each in schema.context_dependent_function_opset_versions if each <= opset]:
        proto = ir.serde.serialize_node(node).SerializeToString()
        types = [_type_of(value).SerializeToString() for value in node.inputs]
        body = schema.get_context_dependent_function_with_opset_version(max(versions), proto, types)
    elif versions := [each for each in schema.function_opset_versions if each <= opset]:
        body = schema.get_function_with_opset_version(max(versions))
    else:
        return None
    function = onnx.FunctionProto.FromString(body)
    return function if function.node else None


def _type_of(value: ir.Value | None) -> onnx.TypeProto:
    if value is None or value.dtype is None:
        return onnx.TypeProto()
    shape = None if value.shape is None else fixed_sizes(value)
    return onnx.helper.make_tensor_type_proto(value.dtype, shape)


@cache
def defaults_of(op_type: str, opset: int) -> dict[str, ir.Attr]:
    defaults = (each.default_value for each in onnx.defs.get_schema(op_type, opset).attributes.values())
    return {default.name: deserialize_attribute(default) for default in defaults if default.type}


def _expanded(build: Builder, node: ir.Node, opset: int) -> Results:
    function = _definition(node, opset)
    if function is None or any(each.HasField("g") for step in function.node for each in step.attribute):
        return None
    given = defaults_of(node.op_type, opset) | settings_of(node)
    values = dict(zip(function.input, node.inputs, strict=False))
    for step in function.node:
        attributes: dict[str, Any] = {}
        for each in step.attribute:
            if source := given.get(each.ref_attr_name) if each.ref_attr_name else deserialize_attribute(each):
                attributes[each.name] = ir.Attr(each.name, source.type, source.value)
        made = build.node(step.op_type, *map(values.get, step.input), outputs=len(step.output), **attributes)
        values.update((name, value) for name, value in zip(step.output, made.outputs, strict=True) if name)
    return [values.get(name) for name in function.output]


@lowers("CastLike", "Celu", "GreaterOrEqual", "HardSwish", "LessOrEqual", "Mish")
def _in_any_opset(build: Builder, node: ir.Node) -> Results:
    """Exporters write these in their own domains, and in opsets that lack them. Opset 18 has them all."""
    return _expanded(build, node, max(build.opset, 18))


def _is_defined(target: Target, node: ir.Node) -> bool:
    """TensorRT builds its own Attention only where it has a fused kernel for the GPU, types and sizes."""
    return not node.domain and (target.lacks(node) or node.op_type == "Attention")


@lowers(when=_is_defined, detail="{op} as its definition in ONNX")
def _defined(build: Builder, node: ir.Node) -> Results:
    return _expanded(build, node, build.opset)


@lowers(
    "HammingWindow", "SpaceToDepth", when=lambda target, node: True, detail="{op} as its definition in ONNX"
)
def _redefined(build: Builder, node: ir.Node) -> Results:
    """Opset 28 gave SpaceToDepth another order, and 29 the window other coefficients. No parser has them."""
    is_new_window = "alpha" in defaults_of(node.op_type, build.opset)
    is_new = is_new_window or node.attributes.get_string("mode", "DCR") != "DCR"
    return _expanded(build, node, build.opset) if is_new else None


def needs_constants(target: Target, node: ir.Node) -> bool:
    values = (input_of(node, index) for each in target.restrictions(node) for index in each.constant)
    return any(value and constant_of(value) is None for value in values)


@lowers(when=needs_constants, detail="{op}'s computed inputs as constants")
def _with_constants(build: Builder, node: ir.Node) -> Results:
    """A definition computes its axes and sizes from shapes, where the parser may want them written out."""
    found = {each: traced_constant(each) for each in node.inputs if constant_of(each) is None}
    known = {value: array for value, array in found.items() if array is not None}
    return build.rebuilt(node, *(known.get(each, each) for each in node.inputs)) if known else None
