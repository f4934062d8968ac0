"""These passes state each output's shape, from which bundles and callers size their buffers."""

import onnx_ir as ir

from converters.cleanup.state import Change, State
from converters.graph.editing import Builder, replace_output
from converters.graph.files import describe
from converters.graph.interface import BATCH
from converters.graph.names import name_of
from converters.graph.shapes import forget_shapes, infer_shapes
from converters.graph.structure import ragged
from converters.predictor.outputs import DETECTION_OUTPUTS

_UNKNOWN = "?"


def count_as_column(state: State) -> Change | None:
    """Turns a model's own `num_detections` from [N] into [N, 1]: DeepStream aborts on an output of rank 1."""
    graph = state.graph
    for old in graph.outputs:
        name = old.name or ""
        if name.removesuffix(":0") == DETECTION_OUTPUTS[3] and old.shape is not None and len(old.shape) == 1:
            break
    else:
        return None
    column = Builder(graph, name).along("Unsqueeze", old, [1])
    column.shape = ir.Shape([old.shape[0], 1])
    replace_output(old, column)
    return Change(
        f"gave {name} the shape [N, 1]", outputs=lambda arrays: arrays | {name: arrays[name][:, None]}
    )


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
