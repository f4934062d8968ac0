"""This pass folds constants and fuses neighbours with onnxsim, within limits that suit every TensorRT."""

import importlib
import sys
from collections.abc import Collection
from functools import partial
from types import ModuleType

import numpy as np
import onnx_ir as ir

from converters.cleanup.passes.fused_names import can_absorb, settle_names
from converters.cleanup.passes.tidy import name_nodes
from converters.cleanup.state import Change, State
from converters.errors import EngineryError
from converters.graph.cutting import prune
from converters.graph.files import EXTERNAL_DATA_FROM, weight_bytes
from converters.graph.names import name_of, results_of
from converters.graph.operators import SHAPE_ONLY, WEIGHTED, is_standard
from converters.graph.shapes import infer_shapes
from converters.graph.structure import input_dependent

_SKIPPED = (
    # These bring in operators that older releases lack, or that have no INT8 scale of their own.
    *("fuse_layer_norm", "fuse_rms_norm", "fuse_lp_normalization"),
    *("fuse_gelu", "fuse_consecutive_log_softmax"),
    *("fuse_attention", "fuse_gqa", "fuse_qkv", "fuse_rope", "fuse_split_gather_concat"),
    *("fuse_matmul_add_bias_into_gemm", "fuse_matmul_add_bias_into_gemm_batched"),
    *("rewrite_bool_where", "rewrite_arg_reduce_select_last_index", "rewrite_where"),
    # These leave a tensor's name on other values, in ways that `settle_names` cannot follow.
    *("fuse_consecutive_mul", "fuse_consecutive_reduce", "fuse_preceding_mul_into_conv"),
    *("eliminate_reshape_around_elementwise", "eliminate_nop_monotone_argmax"),
    # At batch 1 these would erase the very nodes that mix the images of a larger batch.
    *("eliminate_nop_reduce", "eliminate_nop_softmax"),
    # A pool's own padding is not always zeros, and our pass unrolls loops within a size limit.
    *("fuse_pad_into_pool", "eliminate_loop_with_const_trip_count"),
)
_LARGEST_NEW_CONSTANT = 1 << 20
_LARGEST_SHOWN_WEIGHT = 1 << 16
_READS_WEIGHTS = WEIGHTED | {"Gather"}
_SHIELD = "enginery.shield"


def simplify(state: State) -> None:
    """Runs onnxsim. A result that fails its check is dropped for a more cautious one."""
    # Fusions change weights, which is too much to take on trust from a graph that cannot run.
    for fuse in (True, False) if state.runs else (False,):
        attempt = state.fork()
        try:
            if attempt.apply("simplify", partial(_simplify, fuse=fuse)):
                state.adopt(attempt)
            return
        except EngineryError as error:
            print(error.cause)
            done = "only folded constants" if fuse else "was left out"
            state.warn(f"onnxsim {done}, as it failed on this graph or changed its results.")


def _simplify(state: State, fuse: bool) -> Change | None:
    before = state.model
    if before.functions:
        infer_shapes(before)
    after = _run_onnxsim(state, fuse, shielded=())
    if weight_bytes(after) - weight_bytes(before) > _LARGEST_NEW_CONSTANT:
        after = _run_onnxsim(state, fuse, shielded=_inflating(state))
    moved = settle_names(before, after)
    state.model = after
    gone = set(map(name_of, results_of(before.graph))) - set(map(name_of, results_of(after.graph)))
    if not gone and _wiring(before) == _wiring(after):
        return None
    removed = [node for node in before.graph if name_of(node.outputs[0]) in gone]
    return Change(f"onnxsim took {len(before.graph)} nodes to {len(after.graph)}", removed, moved=moved)


def _wiring(model: ir.Model) -> list[object]:
    nodes = model.graph.all_nodes()
    return [(node.op_type, [value and value.name for value in node.inputs]) for node in nodes]


def _inflating(state: State) -> set[str | None]:
    """The nodes that make a large constant of small ones, such as a mask from two ranges."""
    graph = state.graph
    from_values = input_dependent(graph)
    nodes = [node for node in graph if node.outputs[0] not in from_values and node.op_type not in SHAPE_ONLY]
    shapes = state.shapes([value for node in nodes for value in (*node.inputs, *node.outputs) if value])

    def size(values: Collection[ir.Value | None]) -> int:
        return sum(int(np.prod(shapes[value])) for value in values if value in shapes)

    floor = _LARGEST_NEW_CONSTANT // 4
    return {node.name for node in nodes if size(node.outputs) > max(floor, 2 * size(node.inputs))}


def _run_onnxsim(state: State, fuse: bool, shielded: Collection[str | None]) -> ir.Model:
    model, shown = state.model, state.model.clone()
    _state_ranks(shown, state)
    shown.functions.clear()
    hidden = _hide_weights(shown)
    ir.external_data.load_to_model(shown)
    for node in shown.graph:
        if node.name in shielded and is_standard(node):
            node.domain, shown.opset_imports[_SHIELD] = _SHIELD, 1
    try:
        proto, _ = load_onnxsim().simplify(
            ir.to_proto(shown),
            perform_optimization=fuse,
            skipped_optimizers=list(_SKIPPED),
            tensor_size_threshold="1MB",
            certify=False,
        )
    except Exception as error:  # its native core raises whatever it likes
        raise EngineryError(f"onnxsim failed: {error}") from error
    result = ir.from_proto(proto)
    for node in result.graph:
        node.domain = "" if node.domain == _SHIELD else node.domain
    for value in [value for value in result.graph.inputs if value.name in hidden]:
        result.graph.inputs.remove(value)
        value.const_value = hidden[value.name]
        result.graph.register_initializer(value)
    # Where it drops a Reshape that does nothing, onnxsim gives the input that Reshape's names for its axes.
    stated = {value.name: value.shape for value in model.graph.inputs}
    for value in result.graph.inputs:
        value.shape = stated.get(value.name, value.shape)
    result.functions.update(model.functions)
    result.opset_imports.clear()
    result.opset_imports.update(model.opset_imports)
    result.metadata_props.clear()
    result.metadata_props.update(model.metadata_props)
    name_nodes(result)
    prune(result)
    return result


def _state_ranks(model: ir.Model, state: State) -> None:
    """ONNX's checker, which onnxsim calls, wants a shape on every output."""
    ranks = {tensor.name: len(tensor.shape) for tensor in state.interface.outputs}
    for value in model.graph.outputs:
        if value.shape is None:
            rank = state.runs[-1].outputs[value.name or ""].ndim if state.runs else ranks[value.name or ""]
            value.shape = ir.Shape([None] * rank)


def _hide_weights(model: ir.Model) -> dict[str | None, ir.TensorProtocol]:
    """Turns weights into inputs, since copying them is most of onnxsim's time.

    Those that it could fold or fuse stay, unless the model nears the 2 GiB that one message can hold.
    """
    graph, huge = model.graph, weight_bytes(model) >= EXTERNAL_DATA_FROM
    computed = input_dependent(graph)

    def is_final(reader: ir.Node) -> bool:
        result = reader.outputs[0]
        return reader.op_type in _READS_WEIGHTS and result in computed and not can_absorb(result, computed)

    hidden = {}
    for name, value in list(graph.initializers.items()):
        tensor = value.const_value
        if tensor is None or tensor.nbytes <= _LARGEST_SHOWN_WEIGHT or value.is_graph_output():
            continue
        if huge or all(map(is_final, value.consumers())):
            hidden[value.name] = tensor
            del graph.initializers[name]
            value.const_value = None
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
            graph.inputs.append(value)
    return hidden


def load_onnxsim() -> ModuleType:
    """Keeps onnxsim from importing PyTorch for a quantizer, which takes seconds and can crash TensorFlow."""
    if "torch" in sys.modules:
        return importlib.import_module("onnxsim")
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("onnxsim")
    finally:
        del sys.modules["torch"]
