"""This pass computes in float32 what the graph computes in float64, a type that TensorRT does not have."""

import numpy as np
import onnx_ir as ir

from converters.cleanup.state import Change, State
from converters.graph.retyping import as_float32, to_float32
from converters.predictor.runner import Arrays


def narrow_float64(state: State) -> Change | None:
    nodes, tensors = to_float32(state.model, ir.DataType.DOUBLE)
    if not nodes and not tensors:
        return None
    return Change("computes in float32 what was float64", nodes, feeds=_all_narrowed, outputs=_all_narrowed)


def _all_narrowed(arrays: Arrays) -> Arrays:
    return {name: as_float32(array) if array.dtype == np.float64 else array for name, array in arrays.items()}
