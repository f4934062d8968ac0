"""Rewrites a graph for one image, with static shapes, so that it does the same for each of N images.

    [1,8,4,4] ─ Reshape[1,-1,2] ─ Concat(axis 0, priors) ─ [80,2]
    [N,8,4,4] ─ Reshape[-1,64,2] ─ Concat(axis 1, priors for each image) ─ [N,80,2]

No constant is guessed at: every node follows a rule that says where its result has the batch.
"""

from collections.abc import Callable

import onnx_ir as ir

from converters.cleanup.batch import index_rules, layout_rules, math_rules
from converters.cleanup.batch.latent import DECIDES, decides
from converters.cleanup.batch.lifter import STACKED, Lifter
from converters.cleanup.state import Change, State
from converters.errors import Unsupported
from converters.graph.editing import replace_output
from converters.graph.interface import BATCH
from converters.graph.operators import DATA_DEPENDENT, is_standard
from converters.graph.shapes import Dims, forget_shapes
from converters.graph.structure import reads, subgraphs_of
from converters.heads.nms.suppression import is_nms_loop

Rule = Callable[[Lifter, ir.Node], int | tuple[int, ...] | None]

_OPERATORS: dict[Rule, str] = {
    math_rules.broadcast: (
        "Add Sub Mul Div Pow Mod Min Max Sum Mean And Or Xor Equal Less LessOrEqual Greater GreaterOrEqual "
        "Where PRelu BitShift BitwiseAnd BitwiseOr BitwiseXor"
    ),
    math_rules.pointwise: (
        "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Clip Cos Cosh Dropout Elu Erf Exp "
        "Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu "
        "Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu"
    ),
    math_rules.batch_first: (
        "Conv ConvTranspose AveragePool MaxPool LpPool GlobalAveragePool GlobalMaxPool GlobalLpPool LRN "
        "BatchNormalization InstanceNormalization GroupNormalization DepthToSpace SpaceToDepth"
    ),
    math_rules.on_axis: (
        "Softmax LogSoftmax Hardmax TopK ArgMax ArgMin LpNormalization LayerNormalization RMSNormalization"
    ),
    math_rules.reduce: (
        "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp "
        "ReduceSumSquare"
    ),
    math_rules.quantize: "QuantizeLinear DequantizeLinear",
    math_rules.cumulative_sum: "CumSum",
    math_rules.last_two_axes: "Trilu",
    math_rules.grid_sample: "GridSample",
    math_rules.attention: "Attention",
    math_rules.matmul: "MatMul",
    math_rules.gemm: "Gemm",
    math_rules.einsum: "Einsum",
    math_rules.recurrent: "LSTM GRU RNN",
    layout_rules.reshape: "Reshape Flatten Squeeze Unsqueeze",
    layout_rules.measure: "Shape Size",
    layout_rules.transpose: "Transpose",
    layout_rules.concat: "Concat",
    layout_rules.split: "Split",
    layout_rules.slice_: "Slice",
    layout_rules.pad: "Pad",
    layout_rules.tile: "Tile",
    layout_rules.expand: "Expand",
    layout_rules.resize: "Resize",
    index_rules.gather: "Gather",
    index_rules.gather_nd: "GatherND",
    index_rules.elements: "GatherElements ScatterElements",
    index_rules.scatter_nd: "ScatterND",
    index_rules.one_hot: "OneHot",
}
RULES = {op_type: rule for rule, op_types in _OPERATORS.items() for op_type in op_types.split()}


def lift_batch(state: State) -> Change:
    graph = state.graph
    inputs = {value: state.batch_axes[value.name] for value in graph.inputs if value.name in state.batch_axes}
    tensors = [
        *graph.inputs,
        *graph.initializers.values(),
        *(value for node in graph for value in node.outputs),
    ]
    lift = Lifter(graph, state.shapes(tensors), inputs)
    for node in list(graph):
        if any(value in lift.axes for value in reads(node)):
            lift.build = lift.build.at(node)
            try:
                _lift_node(lift, node)
            except Unsupported as reason:
                raise Unsupported(f"{state.cite(node)} {reason}") from None
    shapes = {value.name or "": _batch_first(lift, value) for value in list(graph.outputs)}
    _declare_batch(state.model, lift, inputs)
    state.findings.warnings += [f"{state.cite(node)} {note}." for node, note in lift.notes]
    state.batchable = True
    edited = list(dict.fromkeys(lift.edited))
    return Change(
        f"made the batch dynamic, changing {len(edited)} nodes",
        edited,
        outputs=lambda arrays: {name: array.reshape(shapes[name]) for name, array in arrays.items()},
    )


def _lift_node(lift: Lifter, node: ir.Node) -> None:
    if node.op_type in DATA_DEPENDENT:
        raise Unsupported("gives a result whose size depends on the image, and it cannot be padded")
    if node.op_type == "MaxPool" and len(node.outputs) > 1:
        raise Unsupported("gives indices that count through the whole batch")
    rule = RULES.get(node.op_type, _assume_batch_first) if not node.domain else _assume_batch_first
    forms = _nms_loop(lift, node) if is_nms_loop(node) else rule(lift, node)
    if forms is not None:
        for index, value in enumerate(node.outputs):
            lift.axes[value] = forms if isinstance(forms, int) else forms[index]


def _nms_loop(lift: Lifter, node: ir.Node) -> int:
    """Its body is written for any batch, with the batch in front of all that it reads."""
    body = node.attributes["body"].as_graph()
    for inner in body:
        outer = [index for index, value in enumerate(inner.inputs) if value and value.graph is not body]
        lift.convert(inner, 0, *outer)
    return lift.convert(node, 0, *range(2, len(node.inputs)))


def _assume_batch_first(lift: Lifter, node: ir.Node) -> int:
    """For plugins and rare operators. The proof that follows shows whether it holds."""
    if subgraphs_of(node):
        raise Unsupported(
            DECIDES if decides(node, set(lift.axes)) else "has a subgraph that was written for one image"
        )
    batched = lift.batched(node)
    ends = [*(node.inputs[index] for index in batched), *(value for value in node.outputs if value.name)]
    if not is_standard(node) and any(value not in lift.shapes for value in ends):
        raise Unsupported(
            f"has outputs of unknown shape: give plugin_ops.{node.op_type} a `twin` or its `shapes`"
        )
    if any(lift.shape(value)[:1] != (1,) for value in ends):
        raise Unsupported("has an input or output without a batch axis in front")
    return lift.convert(node, 0, *batched)


def _batch_first(lift: Lifter, output: ir.Value) -> Dims:
    """Gives an output the batch on axis 0, and returns its shape for one image."""
    lift.build.before = None
    if output not in lift.shapes:
        raise Unsupported(f"the shape of output '{output.name}' is not known before the graph runs")
    shape, axis = lift.shape(output), lift.axes.get(output, STACKED)
    if shape[:1] == (1,) and axis == 0:
        return shape
    drop = 0 if shape[:1] == (1,) else axis if axis != STACKED and shape[axis] == 1 else None
    rest = tuple(size for index, size in enumerate(shape) if index != drop)
    if output not in lift.axes or axis != STACKED or rest != shape:
        replace_output(output, lift.stacked_as(output, rest))
    return (1, *rest)


def _declare_batch(model: ir.Model, lift: Lifter, inputs: dict[ir.Value, int]) -> None:
    forget_shapes(model)
    custom = [
        value for node in model.graph if not is_standard(node) for value in node.outputs if value in lift.axes
    ]
    for value in (*inputs, *(value for value in custom if value.name)):
        value.shape = ir.Shape(
            [BATCH if axis == lift.axes[value] else size for axis, size in enumerate(lift.shape(value))]
        )
