"""Graphs that some release needs lowered, each with the operator that must then be gone."""

import numpy as np

from converters.heads.nms.node import append_nms
from converters.heads.nms.rules import Nms
from tests.targets.graphs import graph

IMAGE, TOKENS = "float[batch,4,7,8]", "float[batch,5,8]"
MS = "com.microsoft."


def case(nodes, inputs=IMAGE, output=None, constants="", opset=20, **weights):
    inputs, output = (
        text if " " in text else f"{text} {name}" for text, name in ((inputs, "x"), (output or inputs, "y"))
    )
    return graph(
        f"({inputs}) => ({output}) {f'<{constants}>' if constants else ''} {{ {nodes} }}", opset, **weights
    )


def pool(op, attributes, size, inputs=IMAGE):
    return case(f"y = {op} <ceil_mode=1, {attributes}> (x)", inputs, f"float[batch,4,{size}]")


def resize(attributes, size="14,16", by_sizes=False):
    if by_sizes:
        node, constants = f"y = Resize <axes=[2,3], {attributes}> (x, , , s)", f"int64[2] s = {{{size}}}"
    else:
        height, width = map(int, size.split(","))
        node, constants = (
            f"y = Resize <{attributes}> (x, , s)",
            f"float[4] s = {{1, 1, {height / 7}, {width / 8}}}",
        )
    return case(node, output=f"float[batch,4,{size}]", constants=constants)


def masked(nodes, constants=""):
    """`nodes` make the booleans `m`."""
    return case(
        f"{nodes}  y = Where(m, x, half)",
        constants=", ".join(filter(None, ["float half = {0.25}", constants])),
    )


def integers(nodes, constants):
    """`nodes` make `j` from the integers `i`, which lie in -9..9."""
    nodes = f"big = Mul(x, ten)  i = Cast <to=6> (big)  {nodes}  y = Cast <to=1> (j)"
    return case(nodes, constants=f"float ten = {{9.9}}, {constants}")


def assignment(inputs="float[batch,3,5,6]"):
    """`x[..., 2:4] *= -1`, as PyTorch traces it for dynamic sizes: a row of indices for each element."""
    ranges = "".join(
        f"""n{axis} = Gather(s, a{axis})  r{axis} = Range(a0, n{axis}, a1)
        c{axis} = Reshape(r{axis}, v{axis})  e{axis} = Expand(c{axis}, t)
        u{axis} = Unsqueeze(e{axis}, last)  """
        for axis in range(3)
    )
    nodes = f"""s = Shape(x)  part = Slice(x, from, to, last)  new = Neg(part)  z = Shape(part)
    open = Equal(z, last)  t = Where(open, a1, z)  {ranges}  e3 = Expand(written, t)  u3 = Unsqueeze(e3, last)
    i = Concat <axis=-1> (u0, u1, u2, u3)  y = ScatterND(x, i, new)"""
    numbers = {"from": [2], "to": [4], "last": [-1], "written": [2, 3], "a0": 0, "a1": 1, "a2": 2}
    numbers |= {f"v{axis}": [-1, *[1] * (3 - axis)] for axis in range(3)}
    return case(nodes, inputs, **{name: np.array(each) for name, each in numbers.items()})


def fixed_scatter(points):
    """Negates the elements of every image at these (channel, row)s."""
    nodes = """t = Transpose <perm=[1,2,0,3]> (x)  u = GatherND(t, i)  n = Neg(u)  s = ScatterND(t, i, n)
    y = Transpose <perm=[2,0,1,3]> (s)"""
    return case(nodes, i=np.array(points))


def grid_sample(attributes="", inputs=IMAGE, grid="5,6,2", opset=20):
    """Nearly half of the coordinates lie outside the image."""
    return case(
        f"wide = Mul(g, reach)  y = GridSample {f'<{attributes}>' if attributes else ''} (x, wide)",
        f"{inputs} x, float[batch,{grid}] g",
        f"float[batch,4,{grid[:-2]}]",
        "float reach = {1.8}",
        opset,
    )


def roi_align(attributes, opset=16):
    """Three regions of each image, some of them partly outside it or inside out."""
    nodes = f"""flat = Reshape(g, rows)  r = Mul(flat, reach)  s = Shape(r)  n = Gather(s, zero)
    c = Range(zero, n, one)  i = Div(c, three)
    a = RoiAlign <output_height=2, output_width=3, spatial_scale=0.5, {attributes}> (x, r, i)
    y = Reshape(a, whole)"""
    numbers = {"rows": [-1, 4], "zero": 0, "one": 1, "three": 3, "whole": [-1, 12, 2, 3]}
    arrays = {name: np.array(each) for name, each in numbers.items()}
    return case(
        nodes, f"{IMAGE} x, float[batch,3,4] g", "float[batch,12,2,3]", "float reach = {20}", opset, **arrays
    )


def indexing():
    best = "t, i = TopK <axis=3> (x, k)  "
    return {
        "cumsum": case("y = CumSum(x, a)", constants="int64 a = {2}"),
        "cumsum_backwards": case("y = CumSum <exclusive=1, reverse=1> (x, a)", constants="int32 a = {-1}"),
        "cumsum_integers": integers("j = CumSum <exclusive=1> (i, a)", "int64 a = {1}"),
        "gather_nd": case(
            "y = GatherND(w, x)", "int64[batch,5,2]", "float[batch,5,3]", opset=11, w=(4, 6, 3)
        ),
        "gather_nd_batched": case(
            "i = ArgMax <axis=3> (x)  j = Sub(i, k)  y = GatherND <batch_dims=2> (x, j)",
            output="float[batch,4,7,8]",
            constants="int64 k = {4}",
        ),
        "slice_assignment": assignment(),
        "scatter_block": fixed_scatter([[[c, row] for row in (0, 2, -1)] for c in (1, 2)]),
        "scatter_diagonal": fixed_scatter([[0, 0], [1, 1], [3, 2]]),
        "scatter_found_rows": case(
            """i = ArgMax <axis=1> (x)  s = Shape(x)  n = Gather(s, zero)  r = Range(zero, n, one)
            c = Reshape(r, column)  j = Concat <axis=1> (c, i)  u = ReduceMin <keepdims=0> (x, k)
            y = ScatterND(x, j, u)""",
            "float[batch,9]",
            constants="int64 zero = {0}, int64 one = {1}, int64[1] k = {1}, int64[2] column = {-1, 1}",
        ),
        "scatter_selected": case(
            "m = ReduceMax(x, k)  s = Shape(m)  i = Expand(two, s)  y = ScatterElements <axis=1> (x, i, m)",
            constants="int64 two = {2}, int64[1] k = {1}",
        ),
        "scatter_found_elements": case(
            best + "n = Neg(t)  y = ScatterElements <axis=-1> (x, i, n)", constants="int64[1] k = {3}"
        ),
        "grid_sample": grid_sample(opset=16),
        "grid_sample_border": grid_sample('padding_mode="border", align_corners=1'),
        "grid_sample_nearest": grid_sample('mode="nearest", align_corners=1'),
        "grid_sample_nearest_border": grid_sample('mode="nearest", padding_mode="border"'),
        "grid_sample_reflection": grid_sample('padding_mode="reflection"'),
        "grid_sample_volume": grid_sample(inputs="float[batch,4,3,7,8]", grid="2,5,6,3"),
        "affine_grid": case(
            "n = Shape <end=1> (t)  s = Concat <axis=0> (n, r)  g = AffineGrid(t, s)  y = GridSample(x, g)",
            f"{IMAGE} x, float[batch,2,3] t",
            "float[batch,4,5,6]",
            "int64[3] r = {4, 5, 6}",
        ),
        "roi_align": roi_align("sampling_ratio=2"),
        "roi_align_unaligned": roi_align("sampling_ratio=1", opset=13),
        "deform_conv": case(
            """o = Conv <strides=[2,1]> (x, u)  m = Conv <strides=[2,1]> (x, v)
            y = DeformConv <strides=[2,1], pads=[1,2,1,0], dilations=[1,2], group=2, offset_group=2>
            (x, w, o, b, m)""",
            output="float[batch,6,4,8]",
            u=(24, 4, 1, 1),
            v=(12, 4, 1, 1),
            w=(6, 2, 3, 2),
            b=(6,),
        ),
        "pad_filled": case(
            "y = Pad(x, p, v)",
            output="float[batch,7,7,9]",
            constants="int64[8] p = {0,1,-1,0,0,2,1,1}, float v = {-3}",
        ),
    }


def deconvolution(attributes, size, inputs=IMAGE):
    kernel = (4, 4, *[3] * (inputs.count(",") - 1))
    return case(
        f"y = ConvTranspose <{attributes}> (x, w, b)", inputs, f"float[batch,4,{size}]", w=kernel, b=(4,)
    )


def parser_bugs():
    """Each with the last release whose parser is known to misread or refuse it."""
    rows, halved = "float[batch,8]", "strides=[2,2], "
    bounds = {"s": [2**63 - 1, 1, -2], "e": [-99, 6, -(2**63)], "a": [1, 2, -1], "k": [-1, 2, -2]}
    return {
        "flatten_matrix": ("8.2", case("y = Flatten <axis=0> (x)", rows, "float[1,n]")),
        "flatten_after_last": ("8.2", case("r = Relu(x)  y = Flatten <axis=4> (r)", output="float[n,1]")),
        "squeeze_all": ("7.1", case("y = Squeeze(x)", "float[1,4,1,8]", "float[4,8]")),
        "slice_backwards": (
            "7.1",
            case(
                "y = Slice(x, s, e, a, k)",
                output="float[batch,4,3,4]",
                **{name: np.array(each) for name, each in bounds.items()},
            ),
        ),
        "gemm_unbiased": ("8.0", case("y = Gemm <transB=1> (x, w)", rows, "float[batch,3]", w=(3, 8))),
        "gemm_transposed": (
            "8.0",
            case("t = Transpose(x)  y = Gemm <transA=1> (t, w, b)", rows, "float[batch,3]", w=(8, 3), b=(1,)),
        ),
        "times_vector": ("7.2", case("y = MatMul(x, w)", TOKENS, "float[batch,5]", w=(8,))),
        "vector_times": ("7.2", case("y = MatMul(w, x)", "float[5,8]", "float[8]", w=(5,))),
        "average_pool_lopsided": (
            "8.4",
            case("y = AveragePool <kernel_shape=[3,3], pads=[1,0,0,2]> (x)", output="float[batch,4,6,8]"),
        ),
        "volume_doubled": (
            "8.2",
            deconvolution(
                "strides=[2,2,2], pads=[1,1,1,1,1,0], output_padding=[1,1,1]", "4,6,7", "float[batch,4,2,3,3]"
            ),
        ),
        "deconvolution_to_shape": ("10.1", deconvolution(halved + "output_shape=[14,15]", "14,15")),
        "deconvolution_same_to_shape": (
            "10.1",
            deconvolution(halved + 'auto_pad="SAME_UPPER", output_shape=[13,16]', "13,16"),
        ),
        "deconvolution_valid_padded": (
            "10.1",
            deconvolution(halved + 'auto_pad="VALID", output_padding=[1,0]', "16,17"),
        ),
        "pad_integers": (
            "8.2",
            case(
                "i = Cast <to=6> (x)  j = Pad(i, p, v)  y = Cast <to=1> (j)",
                rows,
                "float[batch,11]",
                "int64[4] p = {0,1,0,2}, int32 v = {-1}",
            ),
        ),
        "global_l1_pool": ("10.1", case("y = GlobalLpPool <p=1> (x)", output="float[batch,4,1,1]")),
        "resize_asymmetric": ("7.2", resize('mode="linear", coordinate_transformation_mode="asymmetric"')),
        "integer_signs": ("7.2", integers("a = Abs(i)  n = Neg(a)  j = Add(n, two)", "int32 two = {2}")),
    }


def operators():
    transform = "coordinate_transformation_mode"
    heads = {"w": (8, 24), "b": (24,)}
    others = indexing() | {name: model for name, (_, model) in parser_bugs().items()}
    return others | {
        "gelu": case("y = Gelu(x)"),
        "gelu_tanh": case('y = Gelu <approximate="tanh"> (x)'),
        "hard_swish": case("s = Mul(x, six)  y = HardSwish(s)", constants="float six = {6}"),
        "mish": case("y = Mish(x)"),
        "swish": case("y = Swish <alpha=1.5> (x)", opset=24),
        "celu": case("y = Celu <alpha=2.0> (x)"),
        "round": case(
            "b = Mul(x, many)  f = Floor(b)  q = Div(f, four)  y = Round(q)",
            constants="float many = {20}, float four = {4}",
        ),
        "einsum": case('y = Einsum <equation="b...d,ed->b...e"> (x, w)', TOKENS, w=(8, 8)),
        "layer_norm": case("y = LayerNormalization(x, w, b)", TOKENS, w=(8,), b=(8,)),
        "layer_norm_axes": case("y = LayerNormalization <axis=2, epsilon=0.1> (x, w)", w=(7, 8)),
        "layer_norm_statistics": case("n, m, i = LayerNormalization(x, w)  y = Sum(n, m, i)", TOKENS, w=(8,)),
        "rms_norm": case("y = RMSNormalization(x, w)", TOKENS, opset=23, w=(8,)),
        "group_norm": case("y = GroupNormalization <num_groups=2> (x, w, b)", opset=21, w=(4,), b=(4,)),
        "mean_variance": case("y = MeanVarianceNormalization <axes=[2,3]> (x)"),
        "lp_norm": case("y = LpNormalization <axis=1> (x)"),
        "attention": case("y = Attention(x, x, x)", opset=23),
        "attention_causal": case(
            "y = Attention <is_causal=1, q_num_heads=2, kv_num_heads=2> (x, x, x)", TOKENS, opset=23
        ),
        "ms_gelu": case(f"y = {MS}Gelu(x)", opset=13),
        "ms_bias_gelu": case(f"y = {MS}BiasGelu(x, b)", opset=13, b=(8,)),
        "ms_fast_gelu": case(f"y = {MS}FastGelu(x, b)", opset=13, b=(8,)),
        "ms_quick_gelu": case(f"y = {MS}QuickGelu(x)", opset=13),
        "ms_conv": case(
            f'y = {MS}FusedConv <activation="Clip", activation_params=[0.0, 0.5]> (x, w, b, x)',
            w=(4, 4, 1, 1),
            b=(4,),
        ),
        "ms_gemm": case(
            f'y = {MS}FusedGemm <activation="LeakyRelu", activation_alpha=0.2, transB=1> (x, w)',
            "float[batch,8]",
            w=(8, 8),
        ),
        "ms_matmul": case(f"y = {MS}FusedMatMul <transB=1, alpha=0.5> (x, x)", TOKENS, "float[batch,5,5]"),
        "ms_skip_norm": case(
            f"n, , , t = {MS}SkipLayerNormalization(x, x, w, b, c)  y = Add(n, t)",
            TOKENS,
            w=(8,),
            b=(8,),
            c=(8,),
        ),
        "ms_skip_rms": case(f"y = {MS}SkipSimplifiedLayerNormalization(x, x, w)", TOKENS, w=(8,)),
        "ms_embedding": case(
            f"y, n = {MS}EmbedLayerNormalization(x, x, a, p, s, w, b)",
            "int32[batch,5]",
            TOKENS,
            a=(9, 8),
            p=(6, 8),
            s=(2, 8),
            w=(8,),
            b=(8,),
        ),
        "ms_attention": case(
            f"y = {MS}Attention <num_heads=2> (x, w, b, m)",
            f"{TOKENS} x, int32[batch,5] m",
            TOKENS,
            **heads,
        ),
        "ms_multi_head": case(f"y = {MS}MultiHeadAttention <num_heads=2> (x, x, x, b)", TOKENS, b=(24,)),
        "or_equal": masked("m = GreaterOrEqual(x, half)"),
        "xor": masked("a = Less(x, half)  n = Neg(x)  b = LessOrEqual(n, half)  m = Xor(a, b)"),
        "is_nan": masked("r = Sqrt(x)  n = IsNaN(r)  m = Not(n)"),
        "is_inf": masked("r = Relu(x)  l = Log(r)  m = IsInf(l)"),
        "boolean_gather": masked(
            "a = Less(x, half)  m = Gather <axis=1> (a, i)", "int64[4] i = {3, 1, 1, 0}"
        ),
        "boolean_transpose": masked("t = Transpose(x)  a = Less(t, half)  m = Transpose(a)"),
        "sign": case("y = Sign(x)"),
        "trilu": case("y = Trilu <upper=0> (x, k)", constants="int64 k = {1}"),
        "mod": integers("j = Mod(i, four)", "int32 four = {4}"),
        "integer_clip": integers(
            "k = Clip(i, low, high)  j = Max(k, low)", "int32 low = {-2}, int32 high = {3}"
        ),
        "integer_relu": integers("k = Relu(i)  j = Add(k, two)", "int32 two = {2}"),
        "integer_power": case("y = Pow(x, three)", constants="int64 three = {3}"),
        "gather_elements": case(
            "t, i = TopK <axis=3> (x, k)  y = GatherElements <axis=3> (x, i)",
            constants="int64[1] k = {8}",
        ),
        "one_hot": case(
            "i = ArgMax <axis=1, keepdims=0> (x)  y = OneHot <axis=1> (i, four, v)",
            constants="int64 four = {4}, float[2] v = {-1, 2}",
        ),
        "pad_reflect": case(
            'y = Pad <mode="reflect"> (x, p)',
            output="float[batch,4,10,9]",
            constants="int64[8] p = {0,0,1,0,0,0,2,1}",
        ),
        "pad_wrap": case(
            'y = Pad <mode="wrap"> (x, p)',
            output="float[batch,4,10,9]",
            constants="int64[8] p = {0,0,1,0,0,0,2,1}",
        ),
        "deconvolution": case(
            "y = ConvTranspose <strides=[2,2], dilations=[2,2]> (x, w)",
            output="float[batch,4,15,17]",
            w=(4, 4, 2, 2),
        ),
        "cast_like": case("c = CastLike(two, x)  y = Mul(x, c)", constants="int64 two = {2}"),
        "max_pool": pool("MaxPool", "kernel_shape=[3,3], strides=[2,2]", "3,4"),
        "max_pool_last_window_dropped": pool(
            "MaxPool", "kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1]", "4,5"
        ),
        "max_pool_wide_stride": pool("MaxPool", "kernel_shape=[1,1], strides=[2,2]", "4,4"),
        "average_pool": pool("AveragePool", "kernel_shape=[3,3], strides=[2,2], count_include_pad=1", "3,4"),
        "average_pool_padded": pool(
            "AveragePool", "kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], count_include_pad=1", "4,5"
        ),
        "average_pool_exclusive": pool(
            "AveragePool", "kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]", "4,5"
        ),
        "average_pool_far_overhang": pool("AveragePool", "kernel_shape=[3,3], strides=[3,3]", "3,3"),
        "pool_dilated": case(
            "y = MaxPool <kernel_shape=[2,3], dilations=[2,2], strides=[2,1], pads=[1,1,1,1]> (x)",
            output="float[batch,4,4,6]",
        ),
        "resize_nearest": resize('mode="nearest"'),
        "resize_nearest_uneven": resize('mode="nearest"', "10,13", by_sizes=True),
        "resize_linear": resize(f'mode="linear", {transform}="align_corners"'),
        "resize_cubic": resize('mode="cubic"'),
        "resize_antialias": resize('mode="linear", antialias=1', "3,4", by_sizes=True),
        "resize_symmetric": resize(f'mode="linear", {transform}="half_pixel_symmetric"', "14,12"),
        "resize_not_whole": case(
            'y = Resize <mode="linear"> (x, , s)',
            output="float[batch,4,3,12]",
            constants="float[4] s = {1, 1, 0.5, 1.5}",
        ),
        "softmax_channels": case("y = Softmax <axis=1> (x)"),
        "softmax_last": case("y = LogSoftmax(x)"),
        "reductions": case(
            "m = ReduceMean(x, a)  s = ReduceSum(x, a)  t = ReduceMax(x, a)  y = Sum(x, m, s, t)",
            constants="int64[2] a = {1, -1}",
        ),
        "log_sum_exp": case(
            "b = Mul(x, many)  y = ReduceLogSumExp <keepdims=0> (b, a)",
            output="float[batch,7,8]",
            constants="float many = {500}, int64[1] a = {1}",
        ),
        "reduction_of_nothing": case("y = ReduceSum <noop_with_empty_axes=1> (x)"),
        "squeeze": case("u = Unsqueeze(x, a)  r = Relu(u)  y = Squeeze(r, a)", constants="int64[1] a = {2}"),
        "split_uneven": case("a, b = Split <axis=2, num_outputs=2> (x)  y = Concat <axis=2> (b, a)"),
        "shape_range": case(
            "n = Shape <end=1> (x)  s = Concat <axis=0> (n, rest)  y = Reshape <allowzero=1> (x, s)",
            output="float[batch,224]",
            constants="int64[1] rest = {224}",
        ),
        "shape_from_the_end": case(
            "n = Shape <start=-3, end=-1> (x)  f = Cast <to=1> (n)  p = ReduceProd(f)  y = Mul(x, p)"
        ),
        "smallest": case(
            "t, i = TopK <largest=0> (x, k)  f = Cast <to=1> (i)  y = Add(t, f)",
            output="float[batch,4,7,3]",
            constants="int64[1] k = {3}",
        ),
        "sum_of_no_axes": case(
            "y = ReduceSum <noop_with_empty_axes=1> (x, a)", opset=13, a=np.array([], np.int64)
        ),
        "computed_kernel": case("k = Neg(w)  y = Conv(x, k)", output="float[batch,2,5,7]", w=(2, 4, 3, 2)),
        "gather_last": case(
            "y = Gather <axis=1> (x, i)", output="float[batch,7,8]", constants="int64 i = {-1}"
        ),
        "gather_last_size": case(
            "s = Shape(x)  n = Gather(s, i)  f = Cast <to=1> (n)  y = Mul(x, f)",
            constants="int64 i = {-2}",
        ),
        "pad_crops": case(
            'y = Pad <mode="reflect"> (x, p)',
            output="float[batch,4,8,6]",
            constants="int64[8] p = {0,0,-1,0,0,0,2,-2}",
        ),
        "trilu_by_default": case("y = Trilu(x)", "float[batch,4,4]"),
        "constant_integer": case("c = Constant <value_int=3> ()  f = Cast <to=1> (c)  y = Mul(x, f)"),
        "float16_inside": case(
            "h = Cast <to=10> (x)  c = Clip(h, low, high)  y = Cast <to=1> (c)",
            low=np.array(0, np.float16),
            high=np.array(0.5, np.float16),
        ),
        "pad_axes": case(
            "y = Pad(x, p, , a)",
            output="float[batch,4,7,11]",
            constants="int64[2] p = {1, 2}, int64[1] a = {-1}",
        ),
        "int64_bindings": case(
            "g = Gather(w, x)  y = ArgMax <axis=2, keepdims=0> (g)", "int64[batch,5]", w=(2, 8)
        ),
        "uint8_bindings": case(
            "f = Cast <to=1> (x)  h = Mul(f, half)  y = Cast <to=2> (h)",
            "uint8[batch,6]",
            constants="float half = {0.5}",
        ),
    }


def detector(per_class_boxes=False, batch="batch", classes=5, anchors=300, **rules):
    boxes = f"float[{batch},{anchors},{classes},4]" if per_class_boxes else f"float[{batch},{anchors},4]"
    scores = f"float[{batch},{anchors},{classes}]"
    model = graph(f"({boxes} boxes, {scores} scores) => (float[] y) {{ y = Identity(scores) }}")
    model.graph.outputs.clear()
    model.graph.remove(model.graph[0], safe=True)
    nms = Nms(**{"score_threshold": 0.3, "iou_threshold": 0.5, "max_detections": 100} | rules)
    model.graph.outputs.extend(append_nms(model, *model.graph.inputs, nms))
    return model


def detectors():
    return {
        "plain_rules": detector(),
        "tensorflow": detector(score_threshold=1e-8, class_offset=1, clip="before", drop_empty=True),
        "tensorflow_clips_after": detector(clip="after", drop_empty=True, max_per_class=10),
        "cap_counts_empty_boxes": detector(
            clip="after", drop_empty=True, max_per_class=20, max_detections=20, classes=1
        ),
        "one_capped_class": detector(max_per_class=15, classes=2, background_class=0),
        "few_survive": detector(score_threshold=1e-8, iou_threshold=0.05, max_detections=400),
        "caffe": detector(background_class=0, candidates_per_class=30, max_detections=200),
        "box_for_each_class": detector(per_class_boxes=True, clip="before", drop_empty=True),
        "class_agnostic": detector(class_agnostic=True),
        "fixed_batch": detector(batch=2),
    }
