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


def loose(nodes, rank=4, inputs=IMAGE, opset=20, **constants):
    """The output's sizes are left open. A list stands for int64 values."""
    arrays = {name: each if isinstance(each, tuple) else np.asarray(each) for name, each in constants.items()}
    return case(nodes, inputs, f"float[{','.join('?' * rank)}]", opset=opset, **arrays)


def refused():
    """Each with the releases to try, which lower it in different ways. `side` is a dynamic axis."""
    f, square = np.float32, "float[batch,4,side,side]"
    whole = """b = Mul(x, ten)  i = Cast <to=7> (b)  r = Neg(b)
        t = Transpose <perm=[0,1,3,2]> (r)  j = Cast <to=7> (t)"""
    indices = "p, i = MaxPool <{}> (x)  c = Cast <to=1> (i)  y = Add(p, c)"
    unpool = "p, i = MaxPool <{0}> (x)  n = Neg(p)  y = MaxUnpool <{0}> (n, i)"
    fold = "r = Reshape(x, rows)  y = Col2Im <{}> (r, image, block)"
    scatter = """t = Transpose <perm=[1,2,0,3]> (x)  u = Slice(t, zero, three, zero)
        v = Gather <axis=1> (u, one)  y = ScatterND <reduction="{}"> (t, places, v)"""
    places = {"zero": [0], "three": [3], "one": 1, "places": [[1, 2], [3, -1], [1, 2]]}
    picks = "a = Abs(x)  b = Mul(a, ten)  i = Cast <to=7> (b)"
    regions = f([[0.3, 1.2, 6.1, 5.9], [-9, -3, 30, 4], [2, 2, 2.5, 2.2], [5, 5, 5, 5], [1, 0, 7.9, 40]])
    align = "y = RoiAlign <output_height=2, output_width=3, {}> (x, regions, images)"
    boxes = {"regions": regions, "images": [0] * 5}
    cubic = """s = Slice(x, zero, two, one)  t = Transpose <perm=[0,2,3,1]> (s)  g = Mul(t, far)
        y = GridSample <mode="cubic", padding_mode="{}", align_corners={}> (x, g)"""
    grid = {"zero": [0], "one": [1], "two": [2], "far": f(1.6)}
    lstm = "t = Transpose <perm=[1,0,2]> (x)  y = LSTM <hidden_size=3, {}> (t, w, r, b)"
    mean = "m = ReduceMean <keepdims=0> (x, axes)"
    cases = {
        "bits": (
            "8.2 rtx",
            loose(
                f"""{whole}  a = BitwiseAnd(i, j)  o = BitwiseOr(i, j)  n = BitwiseNot(o)
                e = BitwiseXor(n, i)  s = Concat <axis=1> (a, o, e)  y = Cast <to=1> (s)""",
                inputs=square,
                ten=f(900),
            ),
        ),
        "integer_ranking": (
            "7.0 8.5",
            loose(
                f"""{whole}  k = Add(i, large)  v, p = TopK <axis=2> (k, two)  w = Sub(v, large)
                a = ArgMax <axis=2> (k)  z = ArgMin <axis=2, select_last_index=1> (k)
                s = Concat <axis=2> (w, p, a, z)  y = Cast <to=1> (s)""",
                inputs=square,
                ten=f(4),
                large=2**29,
                two=[2],
            ),
        ),
        "integer_arithmetic": (
            "8.2 10.3",
            loose(
                f"{whole}  m = MatMul(i, j)  p = Pow(i, three)  s = Add(m, p)  y = Cast <to=1> (s)",
                inputs=square,
                ten=f(9),
                three=3,
            ),
        ),
        "sort_then_slice": (
            "8.2 rtx",
            loose(
                "v, i = TopK(x, all)  y = Slice(v, one, ten, one)",
                2,
                "float[batch,5000]",
                all=[5000],
                one=[1],
                ten=[10],
            ),
        ),
        "long_top_k": (
            "8.2 rtx",
            loose("v, i = TopK <largest=0> (x, k)  y = Identity(v)", 2, "float[batch,5000]", k=[4000]),
        ),
        "last_index": (
            "7.0",
            loose("r = Sign(x)  i = ArgMax <axis=-1, select_last_index=1> (r)  y = Cast <to=1> (i)"),
        ),
        "hardmax": ("7.0 8.5", loose("y = Hardmax <axis=2> (x)", inputs=square)),
        "hardmax_flat": ("8.2", loose("y = Hardmax <axis=2> (x)", opset=11)),
        "pool_indices": (
            "7.0 rtx",
            loose(
                "s = Relu(x)  "
                + indices.format("kernel_shape=[3,2], strides=[2,1], pads=[1,1,1,0]").replace("(x)", "(s)"),
                inputs=square,
            ),
        ),
        "pool_indices_by_column": (
            "10.3",
            loose(indices.format("kernel_shape=[2,2], dilations=[2,1], storage_order=1, ceil_mode=1")),
        ),
        "unpool": (
            "7.0 rtx",
            loose(unpool.format("kernel_shape=[2,2], strides=[2,2]"), inputs="float[batch,2,6,8]"),
        ),
        "unpool_overlapping": ("10.3", loose(unpool.format("kernel_shape=[3,2], strides=[2,2]"))),
        "fold_tiles": (
            "7.0 rtx",
            loose(fold.format("strides=[2,2]"), rows=[0, 4, 56], image=[14, 16], block=[2, 2]),
        ),
        "fold_overlapping": (
            "7.0 rtx",
            loose(
                fold.format("strides=[2,3], dilations=[2,1], pads=[1,0,0,1]"),
                rows=[0, 4, 56],
                image=[15, 24],
                block=[2, 2],
            ),
        ),
        "average_dilated": (
            "7.0 rtx",
            loose("y = AveragePool <kernel_shape=[2,3], dilations=[2,2], pads=[1,1,0,2]> (x)", inputs=square),
        ),
        "lp_pool": (
            "7.0 rtx",
            loose('y = LpPool <kernel_shape=[2,3], p=3, strides=[2,2], auto_pad="SAME_LOWER"> (x)'),
        ),
        "wide_lrn": ("8.2 rtx", loose("y = LRN <size=17, alpha=2.0> (x)", inputs="float[batch,20,3,3]")),
        **{
            f"scatter_{how}": ("7.0 rtx" if how == "add" else "10.3", loose(scatter.format(how), **places))
            for how in ("add", "mul", "max")
        },
        "scatter_elements_add": (
            "8.2 rtx",
            loose(f'{picks}  y = ScatterElements <axis=2, reduction="add"> (x, i, a)', ten=f(3)),
        ),
        "scatter_elements_part": (
            "8.2",
            loose(
                f"""{picks}  j = Slice(i, one, three, one)  u = Slice(a, one, three, one)
                y = ScatterElements <axis=2, reduction="min"> (b, j, u)""",
                ten=f(3),
                one=[1],
                three=[3],
            ),
        ),
        "fourier": (
            "7.0 rtx",
            loose(
                "u = Unsqueeze(x, last)  h = DFT <onesided=1> (u)  y = DFT <inverse=1> (h, nine, two)",
                5,
                last=[-1],
                nine=9,
                two=2,
            ),
        ),
        "stft": (
            "7.0 10.3",
            loose("y = STFT <onesided=1> (x, step, window)", 4, "float[batch,40,1]", step=3, window=(16,)),
        ),
        "determinant": ("7.0 rtx", loose("y = Det(x)", 2, "float[batch,5,4,4]")),
        "float_mod": ("8.2", loose("y = Mod <fmod=1> (x, by)", by=f(0.375))),
        "roi_align_adaptive": ("8.2 rtx", loose(align.format("sampling_ratio=0"), inputs=square, **boxes)),
        "roi_align_max": ("rtx", loose(align.format('sampling_ratio=2, mode="max"'), **boxes)),
        "roi_pool": (
            "8.2 rtx",
            loose(
                "y = MaxRoiPool <pooled_shape=[2,3], spatial_scale=0.9> (x, regions)",
                regions=np.pad(regions, ((0, 0), (1, 0))),
            ),
        ),
        "cubic_zeros": ("8.2", loose(cubic.format("zeros", 0), **grid)),
        "cubic_reflection": ("8.2", loose(cubic.format("reflection", 1), **grid)),
        "deform_dynamic": (
            "8.2 rtx",
            loose("o = Conv(x, v)  y = DeformConv(x, w, o)", inputs=square, v=(8, 4, 2, 2), w=(3, 4, 2, 2)),
        ),
        "affine_dynamic": (
            "8.2 rtx",
            loose(
                f"{mean}  t = MatMul(m, w)  r = Reshape(t, rows)  s = Shape(x)  y = AffineGrid(r, s)",
                inputs=square,
                axes=[2, 3],
                w=(4, 6),
                rows=[-1, 2, 3],
            ),
        ),
        **{
            f"pad_{mode}_dynamic": (
                "8.0",
                loose(f'y = Pad <mode="{mode}"> (x, p)', inputs=square, p=[0, 0, 2, 1] * 2),
            )
            for mode in ("reflect", "edge", "wrap")
        },
        "resize_keeps_aspect": (
            "8.5 rtx",
            loose(
                'y = Resize <mode="linear", axes=[2,3], keep_aspect_ratio_policy="not_larger"> (x, , , s)',
                s=[20, 11],
            ),
        ),
        "einsum_diagonal": ("10.3", loose('y = Einsum <equation="bcii->bi"> (x)', 2, square)),
        "coupled_lstm": (
            "8.2 rtx",
            loose(lstm.format("input_forget=1"), 4, TOKENS, w=(1, 12, 8), r=(1, 12, 3), b=(1, 24)),
        ),
        "unlike_directions": (
            "8.2 rtx",
            loose(
                lstm.format(
                    'direction="bidirectional", activations=["Sigmoid","Tanh","Tanh","Sigmoid","Relu","Tanh"]'
                ),
                4,
                TOKENS,
                w=(2, 12, 8),
                r=(2, 12, 3),
                b=(2, 24),
            ),
        ),
        "reverse_sequence": (
            "7.0 8.5",
            loose(
                "t = Transpose <perm=[1,2,0,3]> (x)  y = ReverseSequence <batch_axis=0, time_axis=1> (t, n)",
                n=[1, 7, 4, 2],
            ),
        ),
        "computed_inputs": (
            "7.0 8.0",
            loose(
                f"""{mean}  c = Conv(x, w, m)  n = InstanceNormalization(c, m, m)  a = Abs(m)
                b = BatchNormalization(n, m, m, m, a)  top = ReduceMax <keepdims=0> (a)
                y = Clip(b, , top)""",
                axes=[0, 2, 3],
                w=(4, 4, 1, 1),
            ),
        ),
    }
    return {name: (versions.split(), model) for name, (versions, model) in cases.items()}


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
