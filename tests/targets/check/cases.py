"""Small graphs on either side of each rule. No verdict is written here: a real builder gives them."""

import numpy as np

from tests.targets.graphs import graph

BATCH = 4
"""Every case is checked and built for a batch of 1 to 4, where it has a dynamic one."""

IMAGE = "float[batch,3,8,8] x"


def one(node, inputs=IMAGE, output="float[?] y", constants="", opset=13, **weights):
    """A graph whose output has no declared shape."""
    model = graph(
        f"({inputs}) => ({output}) {f'<{constants}>' if constants else ''} {{ {node} }}", opset, **weights
    )
    for value in model.graph.outputs:
        value.shape = None
    return model


def per_image_loop(count, after, side=8):
    """Preprocessing as tf2onnx writes it: a loop over the batch that stacks its results."""
    return one(
        f"""shape = Shape(x)  n = Gather(shape, zero)
        last, stacked = Loop({count}, yes, zero) <body = body (int64 i, bool go, int64 at)
            => (bool more, int64 next, float[3,{side},{side}] image) {{
            image = Gather(x, at)  next = Add(at, step)  more = Less(next, n) }}>
        {after}""",
        f"float[batch,3,{side},{side}] x",
        constants="int64 zero = {0}, int64 step = {1}, bool yes = {1}, int64 endless = {9223372036854775807}",
        w=(96, 3, 3, 3),
    )


def branch(then, otherwise, condition="m = ReduceSum <keepdims=0> (x)  c = Greater(m, half)"):
    return one(
        f"""{condition}
        y = If(c) <then_branch = a () => (float[] p) {{ p = {then} }},
                   else_branch = b () => (float[] q) {{ q = {otherwise} }}>""",
        "float[2,1,4] x",
        constants="float half = {0.5}, int64[1] axis = {1}",
    )


def carried(step):
    return one(
        f"""y = Loop(three, yes, x) <body = body (int64 i, bool go, float[] s) => (bool more, float[] t) {{
            more = Identity(go)  t = {step} }}>""",
        "float[2,4] x",
        constants="int64 three = {3}, bool yes = {1}",
    )


def top_k(k):
    return one("y, i = TopK(x, k)", "float[batch,5000] x", constants=f"int64[1] k = {{{k}}}")


def resize(attributes, scales="1, 1, 2, 2", opset=13):
    return one(f"y = Resize <{attributes}> (x, , s)", constants=f"float[4] s = {{{scales}}}", opset=opset)


def quantized(zero_point):
    constants = f"float s = {{0.1}}, {zero_point}"
    nodes = "q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  y = Conv(d, w)"
    return one(nodes, constants=constants, w=(4, 3, 1, 1))


def expanded(side):
    nodes = "e = Expand(x, s)  r = Relu(e)  y = GlobalMaxPool(r)"
    return one(nodes, "float[batch,64,1,1] x", constants=f"int64[4] s = {{1, 64, {side}, {side}}}")


def of_type(node, dtype, result=None):
    return one(f"y = {node}", f"{dtype}[batch,6] x, {dtype}[batch,6] z", f"{result or dtype}[?] y", opset=14)


def cases():
    count = "p = Greater(x, half)  f = Cast <to=1> (p)  t = ReduceSum <keepdims=1> (f)  n = Cast <to=7> (t)"
    ends = "float half = {0.5}, int64[1] zero = {0}"
    nms_inputs = "float[1,20,4] x, float[1,2,20] scores"
    found = {
        "convolution": one("c = Conv(x, w)  y = Relu(c)", w=(4, 3, 3, 3)),
        "convolution_4d": one("y = Conv(x, w)", "float[batch,2,4,4,4,4] x", w=(2, 2, 1, 1, 1, 1)),
        "convolution_wrong_channels": one("y = Conv(x, w)", w=(4, 5, 3, 3)),
        "convolution_computed_weights": one("y = Conv(x, w)", f"{IMAGE}, float[4,3,3,3] w"),
        "unknown_operator": one("y = local.Mystery(x)"),
        "function": one(
            'y = local.Twice(x) } <domain: "local", opset_import: ["" : 13]> Twice (a) => (b) { b = Add(a, a)'
        ),
        "microsoft_fused_conv": one('y = com.microsoft.FusedConv <activation="Relu"> (x, w)', w=(4, 3, 1, 1)),
        "determinant": one("y = Det(x)"),
        "random_float32": one("r = RandomUniformLike <dtype=1> (x)  y = Add(r, x)"),
        "random_float64": one("r = RandomUniformLike <dtype=11> (x)  y = Cast <to=1> (r)"),
        "layer_normalization": one("y = LayerNormalization(x, w)", opset=17, w=(8,)),
        "gelu": one("y = Gelu(x)", opset=20),
        "hard_swish": one("y = HardSwish(x)", opset=14),
        "non_zero": one("y = NonZero(x)", output="int64[?] y"),
        "non_max_suppression": one(
            "y = NonMaxSuppression(x, scores, k, iou)",
            nms_inputs,
            "int64[?] y",
            "int64[1] k = {5}, float[1] iou = {0.5}",
        ),
        "sequence": one("s = SplitToSequence(x)  y = ConcatFromSequence <axis=0> (s)"),
        "topk_smallest": one("y, i = TopK <largest=0> (x, k)", constants="int64[1] k = {2}"),
        "shape_start": one("s = Shape <start=2> (x)  y = Cast <to=1> (s)", opset=15),
        "mean_axes_input": one("y = ReduceMean(x, a)", constants="int64[1] a = {1}", opset=18),
        "sum_of_nothing": one("y = ReduceSum <noop_with_empty_axes=1> (x)"),
        "gather_last": one("y = Gather <axis=1> (x, i)", constants="int64 i = {-1}"),
        "pad_crops": one("y = Pad(x, p)", constants="int64[8] p = {0,0,-1,0,0,0,0,-2}"),
        "trilu_by_default": one("y = Trilu(x)", "float[4,4] x", opset=14),
        "grid_sample_linear": one(
            'y = GridSample <mode="linear"> (x, g)', "float[1,3,8,8] x", opset=20, g=(1, 4, 4, 2)
        ),
        "constant_integer": one("c = Constant <value_int=3> ()  f = Cast <to=1> (c)  y = Mul(x, f)"),
        "float16_inside": one("h = Cast <to=10> (x)  r = Relu(h)  y = Cast <to=1> (r)"),
        "split_uneven": one(
            "y, z = Split <axis=1, num_outputs=2> (x)", output="float[?] y, float[?] z", opset=18
        ),
        "topk_at_limit": top_k(3840),
        "topk_over_limit": top_k(3841),
        "topk_from_shape": one(
            "s = Shape(x)  k = Gather(s, a)  y, i = TopK(x, k)", constants="int64[1] a = {1}"
        ),
        "topk_beyond_axis": one("y, i = TopK(x, k)", constants="int64[1] k = {9}"),
        "volume_under_limit": expanded(1024),
        "volume_over_limit": expanded(4096),
        "eight_axes": one("y = Relu(x)", "float[batch,2,2,2,2,2,2,2] x"),
        "nine_axes": one(
            "u = Unsqueeze(x, a)  y = Relu(u)", "float[batch,2,2,2,2,2,2,2] x", constants="int64[1] a = {1}"
        ),
        "reshape_keeps_batch": one("y = Reshape(x, s)", constants="int64[2] s = {0, -1}"),
        "reshape_bakes_batch": one("y = Reshape(x, s)", constants="int64[2] s = {1, 192}"),
        "reshape_from_shape": one(
            "s = Shape(x)  n = Gather(s, a)  t = Concat <axis=0> (n, rest)  y = Reshape(x, t)",
            constants="int64[1] a = {0}, int64[1] rest = {192}",
        ),
        "concat_bakes_batch": one("y = Concat <axis=1> (x, w)", w=(1, 1, 8, 8)),
        "broadcast": one("y = Add(x, w)", w=(3, 1, 1)),
        "broadcast_misfit": one("y = Add(x, w)", w=(5, 1, 1)),
        "matmul_misfit": one("y = MatMul(x, w)", w=(7, 4)),
        "slice_by_data": one(f"{count}  y = Slice(x, zero, n)", "float[16] x", constants=ends),
        "slice_by_scores": one(
            f"""c = Conv(x, w)  r = Flatten <axis=0> (c)  v = Squeeze(r, zero)
            {count.replace("(x", "(v")}  y = Slice(v, zero, n)""",
            "float[1,3,16,16] x",
            constants=ends,
            w=(4, 3, 1, 1),
        ),
        "fill_by_data": one(f"{count}  y = ConstantOfShape(n)", "float[16] x", constants=ends),
        "reshape_by_input": one("y = Reshape(x, s)", "float[2,6] x, int64[2] s"),
        "reduce_by_input": one("y = ReduceSum(x, a)", "float[2,6] x, int64[1] a"),
        "loop_counted_by_batch": per_image_loop("n", "y = Conv(stacked, w)"),
        "loop_without_count": per_image_loop("endless", "y = Conv(stacked, w)"),
        "loop_without_count_too_large": per_image_loop(
            "endless", "y = Conv <strides=[2,2], pads=[1,1,1,1]> (stacked, w)", 300
        ),
        "loop_carries_one_shape": carried("Add(s, s)"),
        "loop_grows_its_state": carried("Concat <axis=0> (s, s)"),
        "if_same_shapes": branch("Relu(x)", "Neg(x)"),
        "if_other_sizes": branch("Relu(x)", "Concat <axis=2> (x, x)"),
        "if_other_ranks": branch("Squeeze(x, axis)", "Neg(x)"),
        "if_constant": branch("Squeeze(x, axis)", "Neg(x)", "c = Constant <value = bool {1}> ()"),
        "uint8_input_cast": one("y = Cast <to=1> (x)", "uint8[batch,8,8,3] x"),
        "uint8_input_transposed": one(
            "t = Transpose <perm=[0,3,1,2]> (x)  y = Cast <to=1> (t)", "uint8[batch,8,8,3] x"
        ),
        "uint8_input_to_int": one("y = Cast <to=6> (x)", "uint8[batch,8] x", "int32[?] y"),
        "uint8_inside": one("u = Cast <to=2> (x)  y = Cast <to=1> (u)"),
        "uint8_output": one("y = Cast <to=2> (x)", output="uint8[?] y"),
        "float64_inside": one("d = Cast <to=11> (x)  s = Sqrt(d)  y = Cast <to=1> (s)"),
        "int16_input": one("y = Cast <to=1> (x)", "int16[batch,8] x"),
        "int8_input": one("y = Cast <to=1> (x)", "int8[batch,8] x"),
        "embedding": one("y = Gather(w, x)", "int64[batch,8] x", w=(10, 4)),
        "pool_dilated": one("y = MaxPool <kernel_shape=[2,2], dilations=[2,2]> (x)"),
        "pool_indices": one("y, i = MaxPool <kernel_shape=[2,2]> (x)", output="float[?] y, int64[?] i"),
        "pool_ceil": one("y = MaxPool <kernel_shape=[3,3], strides=[2,2], ceil_mode=1> (x)"),
        "resize_nearest": resize('mode="nearest"'),
        "resize_cubic": resize('mode="cubic"'),
        "resize_antialias": resize('mode="linear", antialias=1', "1, 1, 0.5, 0.5", 18),
        "resize_linear_batch": resize('mode="linear"', "2, 1, 2, 2"),
        "resize_symmetric": resize(
            'mode="linear", coordinate_transformation_mode="half_pixel_symmetric"', opset=19
        ),
        "resize_axes": one("y = Resize <axes=[2,3]> (x, , , s)", constants="int64[2] s = {9, 9}", opset=18),
        "deconvolution_dilated": one(
            "y = ConvTranspose <strides=[2,2], dilations=[2,2]> (x, w)", w=(3, 4, 2, 2)
        ),
        "pad_reflect": one('y = Pad <mode="reflect"> (x, p)', constants="int64[8] p = {0,0,1,1,0,0,1,1}"),
        "pad_wrap": one('y = Pad <mode="wrap"> (x, p)', constants="int64[8] p = {0,0,1,1,0,0,1,1}", opset=19),
        "einsum": one('y = Einsum <equation="bcij,bcjk->bcik"> (x, x)'),
        "einsum_ellipsis": one('y = Einsum <equation="...ij,...jk->...ik"> (x, x)'),
        "scatter": one(
            "y = ScatterND(x, i, w)", "float[4,3] x", constants="int64[1,1] i = {1}", opset=16, w=(1, 3)
        ),
        "scatter_adds": one(
            'y = ScatterND <reduction="add"> (x, i, w)',
            "float[4,3] x",
            constants="int64[1,1] i = {1}",
            opset=16,
            w=(1, 3),
        ),
        "quantized_symmetric": quantized("int8 z = {0}"),
        "quantized_offset": quantized("int8 z = {3}"),
        "quantized_unsigned": quantized("uint8 z = {0}"),
        "lstm": one("y = LSTM <hidden_size=4> (x, w, r)", "float[5,2,3] x", w=(1, 16, 3), r=(1, 16, 4)),
        "vector_by_matrix": one("y = MatMul(x, w)", "float[4] x", w=(4, 3)),
        "vector_by_stack": one("y = MatMul(x, w)", "float[4] x", w=(2, 4, 3)),
        "attention_float32": one("y = Attention(x, k, k)", "float[2,3,4,8] x", opset=23, k=(2, 3, 6, 8)),
        "scatter_adding": one(
            'y = ScatterElements <axis=1, reduction="add"> (x, i, u)',
            "float[1,5] x",
            opset=18,
            i=np.int64([[1, 1]]),
            u=(1, 2),
        ),
        "lstm_lengths": one(
            "y = LSTM <hidden_size=4> (x, w, r, , n)",
            "float[5,2,3] x",
            w=(1, 16, 3),
            r=(1, 16, 4),
            n=np.int32([5, 3]),
        ),
    }
    unary = ["Abs", "Neg", "Relu", "Sign", "Clip", "ReduceMax", "ReduceSum", "ReduceMean", "Transpose"]
    for dtype in ("int32", "int64"):
        found |= {f"{dtype}_{op}": of_type(f"{op}(x)", dtype) for op in unary}
        found |= {
            f"{dtype}_{op}": of_type(f"{op}(x, z)", dtype) for op in ("Add", "Div", "Max", "Mod", "Pow")
        }
        found[f"{dtype}_ArgMax"] = of_type("ArgMax <axis=1> (x)", dtype, "int64")
        found[f"{dtype}_MatMul"] = one("y = MatMul(x, x)", f"{dtype}[4,4] x", f"{dtype}[?] y")
        found[f"{dtype}_TopK"] = one(
            "y, i = TopK(x, k)", f"{dtype}[4,4] x", f"{dtype}[?] y", "int64[1] k = {2}"
        )
        found[f"{dtype}_CumSum"] = one(
            "y = CumSum(x, a)", f"{dtype}[4,4] x", f"{dtype}[?] y", "int64 a = {1}"
        )
    for node in ("Equal(x, z)", "Xor(x, z)", "Where(x, z, x)", "Concat <axis=1> (x, z)", "Transpose(x)"):
        found[f"bool_{node.split('(')[0].split()[0]}"] = of_type(node, "bool")
    return found
