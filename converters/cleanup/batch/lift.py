"""This rewrite makes a graph for one image, with static shapes, do the same for each of N images.

    [1,8,4,4] ─ Reshape[1,-1,2] ─ Concat(axis 0, priors) ─ [80,2]
    [N,8,4,4] ─ Reshape[-1,64,2] ─ Concat(axis 1, priors for each image) ─ [N,80,2]

No constant is guessed at: every node follows a rule that says where its result has the batch.
"""

from collections.abc import Callable

import onnx_ir as ir

from converters.cleanup.batch import index_rules, layout_rules, math_rules
from converters.cleanup.batch.lifter import STACKED, Lifter, data_inputs
from converters.cleanup.batch.mixing import DECIDES, decides
from converters.cleanup.state import Change, State
from converters.errors import Unsupported
from converters.graph import operators as ops
from converters.graph.editing import replace_output, required
from converters.graph.interface import BATCH
from converters.graph.names import results_of, tensors_of
from converters.graph.shapes import Dims, forget_shapes
from converters.graph.structure import reads, subgraph_of, subgraphs_of
from converters.heads.nms.suppression import is_nms_loop

Rule = Callable[[Lifter, ir.Node], int | tuple[int, ...] | None]

_ALONG_AXES = ops.NORMALIZING | ops.REDUCTIONS | {"TopK", "ArgMax", "ArgMin", "CumSum"}
RULES: dict[str, Rule] = {
    **dict.fromkeys(ops.BROADCASTING, math_rules.broadcast),
    **dict.fromkeys(ops.UNARY, math_rules.unary),
    **dict.fromkeys(ops.BATCH_FIRST | {"GridSample", "Col2Im", "DeformConv", "STFT"}, math_rules.batch_first),
    **dict.fromkeys(_ALONG_AXES, math_rules.along_axes),
    **dict.fromkeys(ops.QDQ, math_rules.quantize),
    **dict.fromkeys(ops.RECURRENT, math_rules.recurrent),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), layout_rules.reshape),
    **dict.fromkeys(ops.SHAPE_ONLY, layout_rules.measure),
    **dict.fromkeys(("Split", "GatherElements", "ScatterElements"), layout_rules.along_one_axis),
    "MaxUnpool": math_rules.unpool,
    "Trilu": math_rules.last_two_axes,
    "Attention": math_rules.attention,
    "MatMul": math_rules.matmul,
    "Gemm": math_rules.gemm,
    "Einsum": math_rules.einsum,
    "Transpose": layout_rules.transpose,
    "Concat": layout_rules.concat,
    "Slice": layout_rules.slice_,
    "Pad": layout_rules.pad,
    "Tile": layout_rules.tile,
    "Expand": layout_rules.expand,
    "Resize": layout_rules.resize,
    "Gather": index_rules.gather,
    "GatherND": index_rules.gather_nd,
    "ScatterND": index_rules.scatter_nd,
    "OneHot": index_rules.one_hot,
}


def lift_batch(state: State) -> Change:
    graph = state.graph
    inputs = {value: state.batch_axes[value.name] for value in graph.inputs if value.name in state.batch_axes}
    lift = Lifter(graph, state.shapes(list(tensors_of(state.model).values())), inputs)
    for node in list(graph):
        if any(value in lift.axes for value in reads(node)):
            lift.build = lift.build.at(node)
            try:
                _lift_node(lift, node)
            except Unsupported as reason:
                raise Unsupported(f"{state.cite(node)} {reason}") from None
    shapes = {value.name or "": _batch_first(lift, value) for value in list(graph.outputs)}
    forget_shapes(state.model)
    custom = results_of(node for node in graph if not ops.is_standard(node))
    for value in (*inputs, *(value for value in custom if value.name and value in lift.axes)):
        sizes = enumerate(lift.shape(value))
        value.shape = ir.Shape([BATCH if axis == lift.axes[value] else size for axis, size in sizes])
    state.findings.warnings += [f"{state.cite(node)} {note}." for node, note in lift.notes]
    state.batchable = True
    edited = list(dict.fromkeys(lift.edited))
    return Change(
        f"made the batch dynamic, changing {len(edited)} nodes",
        edited,
        outputs=lambda arrays: {name: array.reshape(shapes[name]) for name, array in arrays.items()},
    )


def _only_unpools(indices: ir.Value) -> bool:
    return not indices.is_graph_output() and all(node.op_type == "MaxUnpool" for node in indices.consumers())


def _lift_node(lift: Lifter, node: ir.Node) -> None:
    if node.op_type in ops.DATA_DEPENDENT:
        raise Unsupported("gives a result whose size depends on the image, and it cannot be padded")
    if node.op_type == "MaxPool" and not all(map(_only_unpools, node.outputs[1:])):
        raise Unsupported("gives indices that count through the whole batch")
    rule = RULES.get(ops.op(node), _assume_batch_first)
    if ops.op(node) in RULES and (settings := set(lift.batched(node)) - set(data_inputs(node))):
        name = required(node, min(settings)).name
        raise Unsupported(f"takes '{name}' from the image, but reads only one for the whole batch")
    forms = _nms_loop(lift, node) if is_nms_loop(node) else rule(lift, node)
    if forms is not None:
        for index, value in enumerate(node.outputs):
            lift.axes[value] = forms if isinstance(forms, int) else forms[index]


def _nms_loop(lift: Lifter, node: ir.Node) -> int:
    """Its body is written for any batch, with the batch in front of all that it reads."""
    body = subgraph_of(node)
    for inner in body:
        outer = [index for index, value in enumerate(inner.inputs) if value and value.graph is not body]
        lift.convert(inner, 0, *outer)
    return lift.convert(node, 0, *range(2, len(node.inputs)))


def _assume_batch_first(lift: Lifter, node: ir.Node) -> int:
    """For plugins and rare operators. The proof that follows shows whether it holds."""
    if subgraphs_of(node):
        by_values = decides(node, set(lift.axes))
        raise Unsupported(DECIDES if by_values else "has a subgraph that was written for one image")
    batched = lift.batched(node)
    ends = [*(node.inputs[index] for index in batched), *(value for value in node.outputs if value.name)]
    if not ops.is_standard(node) and any(value not in lift.shapes for value in ends):
        fix = f"give plugin_ops.{node.op_type} a `twin` or its `shapes`"
        raise Unsupported(f"has outputs of unknown shape: {fix}")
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
