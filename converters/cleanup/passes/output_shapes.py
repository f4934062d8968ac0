"""States each output's shape, from which bundles and callers size their buffers."""

import onnx_ir as ir

from converters.cleanup.state import Change, Work
from converters.graph.editing import Builder, replace_output
from converters.graph.interface import BATCH, DETECTION_OUTPUTS
from converters.graph.shapes import forget_shapes, infer_shapes
from converters.graph.structure import ragged


def count_as_column(work: Work) -> Change | None:
    """Turns a model's own `num_detections` from [N] into [N, 1]: DeepStream aborts on an output of rank 1."""
    graph = work.model.graph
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


def declare_shapes(work: Work) -> None:
    """Inference comes first; what it leaves open is read from the runs, or else from the export."""
    model = work.model
    forget_shapes(model)
    infer_shapes(model)
    varying = ragged(model.graph)
    stated = {tensor.name: tensor.shape for tensor in work.interface.outputs}
    for value in model.graph.outputs:
        name = value.name or ""
        inferred = (
            None
            if value.shape is None
            else [dim if isinstance(dim, int) else dim.value for dim in value.shape]
        )
        if work.runs:
            value.type = value.type or ir.TensorType(ir.DataType.from_numpy(work.runs[0].outputs[name].dtype))
            dims = _measured(work, name, inferred, steady=value not in varying)
        elif inferred is None or name not in stated or len(inferred) != len(stated[name]):
            dims = inferred or list(stated.get(name, ()))
        else:
            dims = [
                own if isinstance(own, int) else other
                for own, other in zip(inferred, stated[name], strict=True)
            ]
        if work.batchable and dims:
            dims[0] = BATCH
        value.shape = ir.Shape(
            [
                dim if isinstance(dim, int) or dim in work.interface.axes else f"{name}_axis{axis}"
                for axis, dim in enumerate(dims)
            ]
        )


def _measured(
    work: Work, name: str, inferred: list[int | str | None] | None, steady: bool
) -> list[int | str | None]:
    smallest, largest = (work.runs[index].outputs[name].shape for index in (0, -1))
    if inferred is None or len(inferred) != len(largest):
        inferred = [None] * len(largest)
    if not steady or len(smallest) != len(largest):
        return inferred
    spans = {(span.min, span.max): axis for axis, span in work.interface.axes.items() if axis != BATCH}
    return [
        low if low == high else known if known in work.interface.axes else spans.get((low, high))
        for low, high, known in zip(smallest, largest, inferred, strict=True)
    ]
