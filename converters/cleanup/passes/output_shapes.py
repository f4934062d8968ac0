"""These passes state each output's shape, from which bundles and callers size their buffers."""

import numpy as np
import onnx_ir as ir

from converters.cleanup.state import Change, State
from converters.graph.editing import Builder, constant_of, replace_output, required
from converters.graph.files import describe
from converters.graph.interface import BATCH
from converters.graph.names import name_of
from converters.graph.shapes import forget_shapes, infer_shapes, rank_of
from converters.graph.structure import input_dependent, ragged
from converters.predictor.outputs import DETECTION_OUTPUTS

_UNKNOWN = "?"


def count_as_column(state: State) -> Change | None:
    """Turns a model's own `num_detections` from [N] into [N, 1]: DeepStream aborts on an output of rank 1."""
    graph = state.graph
    counts = (value for value in graph.outputs if name_of(value).removesuffix(":0") == DETECTION_OUTPUTS[3])
    if (old := next((value for value in counts if rank_of(value) == 1), None)) is None:
        return None
    name = name_of(old)
    column = Builder(graph, name).along("Unsqueeze", old, [1])
    column.shape = ir.Shape([*(old.shape or ()), 1])
    replace_output(old, column)
    detail = f"gave {name} the shape [N, 1]"
    return Change(detail, outputs=lambda arrays: arrays | {name: arrays[name][:, None]})


def declare_shapes(state: State) -> None:
    """Inference comes first; what it leaves open is read from the runs, or else from the export."""
    forget_shapes(state.model)
    varying = ragged(infer_shapes(state.model).graph)
    stated = {tensor.name: tensor.shape for tensor in state.interface.outputs}
    for value in state.graph.outputs:
        name, dims = name_of(value), list(describe(value).shape)
        if state.runs:
            value.dtype = value.dtype or ir.DataType.from_numpy(state.runs[0].outputs[name].dtype)
            dims = _measured(state, name, dims, steady=value not in varying)
        elif value.shape is not None and name in stated and len(dims) == len(stated[name]):
            dims = [dim if isinstance(dim, int) else old for dim, old in zip(dims, stated[name], strict=True)]
        else:
            dims = dims or list(stated.get(name, ()))
        if state.batchable and dims:
            dims[0] = BATCH
        value.shape = ir.Shape(
            dim if isinstance(dim, int) or dim in state.interface.axes else f"{name}_axis{axis}"
            for axis, dim in enumerate(dims)
        )


def _measured(state: State, name: str, inferred: list[int | str], steady: bool) -> list[int | str]:
    smallest, largest = (state.runs[index].outputs[name].shape for index in (0, -1))
    if len(inferred) != len(largest):
        inferred = [_UNKNOWN] * len(largest)
    if not steady or len(smallest) != len(largest):
        return inferred
    spans = {(span.min, span.max): axis for axis, span in state.interface.axes.items() if axis != BATCH}
    return [
        low if low == high else known if known in state.interface.axes else spans.get((low, high), _UNKNOWN)
        for low, high, known in zip(smallest, largest, inferred, strict=True)
    ]


def settle_reshapes(state: State) -> Change | None:
    """Reshape(x, Concat(Shape(x)[0], -1, 4))     →     Reshape(x, [-1, 4420, 4]), if only the batch varies.

    TensorRT reports the size behind a -1 as dynamic when the batch is, and DeepStream refuses such an output.
    """
    if not state.batchable or not state.runs or state.has_other_axes:
        return None
    steady = input_dependent(state.graph) - ragged(state.graph)
    reshapes = [node for node in state.graph if node.op_type == "Reshape" and node.outputs[0] in steady]
    nodes = [node for node in reshapes if (target := constant_of(required(node, 1))) is None or 0 in target]
    shapes = state.observe_shapes((node.outputs[0] for node in nodes), state.batch_feeds(1, 2))
    build, settled = Builder(state.graph, "reshape"), []
    for node in nodes:
        alone, both = map(np.array, shapes[node.outputs[0]])
        if alone.shape == both.shape and alone.size and alone.all() and (alone != both).sum() == 1:
            node.replace_input_with(1, build.at(node).constant(np.where(alone != both, -1, alone)))
            settled.append(node)
    return Change(f"gave {len(settled)} Reshape nodes a constant target", settled) if settled else None
