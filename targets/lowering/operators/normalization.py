"""These lowerings write normalisations in the spelling that TensorRT fuses back into one kernel."""

from collections.abc import Sequence

import onnx_ir as ir

from converters.graph.editing import Builder, input_of
from converters.graph.shapes import fixed_sizes
from converters.graph.structure import is_used
from targets.lowering.rewrite import Results, Target, like, lowers

T = ir.DataType


def normalized(
    build: Builder, x: ir.Value, dtype: T | None, axes: Sequence[int], epsilon: float, centre: bool = True
) -> list[ir.Value | None]:
    """The result, the mean and the deviation. Squares would overflow float16, so they are float32."""
    narrow = dtype in (T.FLOAT16, T.BFLOAT16)
    wide = build.cast(x, T.FLOAT) if narrow else x
    mean = build.along("ReduceMean", wide, axes) if centre else None
    centred = wide if mean is None else build.op("Sub", wide, mean)
    variance = build.along("ReduceMean", build.op("Pow", centred, 2.0), axes)
    deviation = build.op("Sqrt", build.op("Add", variance, float(epsilon)))
    result = build.op("Div", centred, deviation)
    return [build.cast(result, dtype) if dtype and narrow else result, mean, deviation]


def _scaled(build: Builder, x: ir.Value | None, scale: ir.Value | None, bias: ir.Value | None) -> ir.Value:
    scaled = build.op("Mul", x, scale)
    return scaled if bias is None else build.op("Add", scaled, bias)


def _layer_wanted(target: Target, node: ir.Node) -> bool:
    return target.lacks(node) or any(map(is_used, node.outputs[1:]))


@lowers("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization", when=_layer_wanted)
def _layer(build: Builder, node: ir.Node, x: ir.Value, scale: ir.Value) -> Results:
    axis, rank = node.attributes.get_int("axis", -1), len(fixed_sizes(x))
    if axis >= 0 and not rank:
        return None
    axes = range(axis % rank, rank) if rank else range(axis, 0)
    epsilon, centre = node.attributes.get_float("epsilon", 1e-5), node.op_type == "LayerNormalization"
    result, mean, deviation = normalized(build, x, x.dtype, axes, epsilon, centre)
    inverse = build.op("Reciprocal", deviation) if any(map(is_used, node.outputs[1:])) else None
    return [_scaled(build, result, scale, input_of(node, 2)), *([mean] if centre else []), inverse]


@lowers("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def _skip_layer(build: Builder, node: ir.Node, x: ir.Value, skip: ir.Value, scale: ir.Value) -> Results:
    centre = node.op_type == "SkipLayerNormalization"
    total = build.op("Add", x, skip)
    if (bias := input_of(node, 4 if centre else 3)) is not None:
        total = build.op("Add", total, bias)
    result = normalized(build, total, x.dtype, [-1], node.attributes.get_float("epsilon", 1e-12), centre)[0]
    return [_scaled(build, result, scale, input_of(node, 3) if centre else None), None, None, total]


@lowers("EmbedLayerNormalization")
def _embed_layer(build: Builder, node: ir.Node) -> Results:
    ids, segment_ids, words, positions, segments, scale, bias, mask, position_ids = (
        input_of(node, index) for index in range(9)
    )
    assert words is not None
    if position_ids is None:
        placed = build.op("Slice", positions, [0], build.slice(build.op("Shape", ids), 0, 1, 2), [0])
    else:
        placed = build.op("Gather", positions, position_ids)
    total = build.op("Add", build.op("Gather", words, ids), placed)
    if segment_ids is not None:
        total = build.op("Add", total, build.op("Gather", segments, segment_ids))
    result = normalized(build, total, words.dtype, [-1], node.attributes.get_float("epsilon", 1e-12))[0]
    lengths = None if mask is None else build.along("ReduceSum", mask, [1], keepdims=0)
    return [_scaled(build, result, scale, bias), lengths, total]


# Parsers before 10.9 read the scale as opset 18 defined it, whatever the opset.
@lowers("GroupNormalization", before="10.9")
@lowers("GroupNormalization")
def _group(build: Builder, node: ir.Node, x: ir.Value, scale: ir.Value, bias: ir.Value) -> Results:
    groups, rank = node.attributes.get_int("num_groups", 1), len(fixed_sizes(x))
    if not rank:
        return None
    grouped = build.op("Reshape", x, [0, groups, -1])
    result = normalized(build, grouped, x.dtype, [2], node.attributes.get_float("epsilon", 1e-5))[0]
    if build.opset < 21:  # until then the scale and bias were per group, not per channel
        result = _scaled(build, result, *(build.op("Reshape", each, [1, -1, 1]) for each in (scale, bias)))
        return [build.op("Reshape", result, build.op("Shape", x))]
    per_channel = (build.op("Reshape", each, [1, -1] + [1] * (rank - 2)) for each in (scale, bias))
    return [_scaled(build, build.op("Reshape", result, build.op("Shape", x)), *per_channel)]


def _mean_variance_wanted(target: Target, node: ir.Node) -> bool:
    """No parser reads `epsilon`, which came with opset 29."""
    return target.lacks(node) or "epsilon" in node.attributes


@lowers("MeanVarianceNormalization", when=_mean_variance_wanted)
def _mean_variance(build: Builder, node: ir.Node, x: ir.Value, *, epsilon: float = 1e-9) -> Results:
    axes = node.attributes.get_ints("axes", (0, 2, 3)) or range(len(fixed_sizes(x)))
    _, mean, deviation = normalized(build, x, T.FLOAT, axes, 0)
    return [build.op("Div", build.op("Sub", x, mean), build.op("Add", deviation, like(x, epsilon)))]


@lowers("LpNormalization")
def _lp(build: Builder, node: ir.Node, x: ir.Value, *, p: int = 2, axis: int = -1) -> Results:
    norm = build.along(f"ReduceL{p}", x, [axis])
    return [build.op("Div", x, build.op("Max", norm, like(x, 1e-30)))]
