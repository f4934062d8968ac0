"""This module reads and writes ONNX files of any size."""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from converters.graph.interface import Interface, Tensor

# Protobuf stops at 2 GiB; well before that, its copies of the weights cost more than a second file does.
EXTERNAL_DATA_FROM = 1 << 30


def load_graph(path: Path) -> ir.Model:
    """External weights stay on disk until they are read."""
    return ir.load(path, format="protobuf")


def weight_bytes(model: ir.Model) -> int:
    tensors = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def save_graph(model: ir.Model, path: Path, *, weights_apart: bool = False) -> None:
    """Writes one file, or for a large model or on request two: its weights go to `<name>.data`."""
    if weight_bytes(model) >= EXTERNAL_DATA_FROM:
        ir.save(model, path, format="protobuf", external_data=path.name + ".data")
    elif weights_apart:
        # The operators' own constants stay inside, where shape inference can read them.
        ir.save(model, path, "protobuf", external_data=path.name + ".data", size_threshold_bytes=1 << 16)
    else:
        ir.external_data.load_to_model(model)
        ir.save(model, path, format="protobuf")


def ir_dtype(name: str) -> ir.DataType:
    """The ONNX element type for NumPy's name of it."""
    return ir.DataType.from_numpy(np.dtype(name))


def describe(value: ir.Value) -> Tensor:
    """A graph input or output as a record. An axis with neither size nor name becomes `?`."""
    dims = (dim if isinstance(dim, int) else dim.value or "?" for dim in value.shape or ())
    # Some exporters write -1 for an open axis.
    shape = tuple("?" if isinstance(dim, int) and dim < 0 else dim for dim in dims)
    dtype = value.dtype or ir.DataType.FLOAT
    return Tensor(name=value.name or "", dtype=dtype.numpy().name, shape=shape)


def refreshed(interface: Interface, model: ir.Model) -> Interface:
    """The interface with the names, types and shapes that the graph has now. Inputs keep their order."""
    inputs = tuple(
        known.model_copy(update=dict(describe(value)))
        for known, value in zip(interface.inputs, model.graph.inputs, strict=True)
    )
    outputs = tuple(describe(value) for value in model.graph.outputs)
    return interface.model_copy(update={"inputs": inputs, "outputs": outputs})
