"""This module refuses what nvinfer cannot allocate buffers for. `targets.lowering.bindings` repairs most."""

from converters.errors import EngineryError
from converters.graph.interface import BATCH, Tensor
from targets.bundles.deployment import Deployment

_TYPES = ("float32", "float16", "int32", "int8")
_TYPES_FROM_8 = ("int64", "uint8", "bool")
_LARGEST_BATCH = 1024


def require_bindings(deployment: Deployment) -> None:
    interface = deployment.interface
    if interface.batch.max > _LARGEST_BATCH:
        raise EngineryError(
            f"nvinfer takes batches of up to {_LARGEST_BATCH}, but batch.max is {interface.batch.max}.",
            "Lower it.",
        )
    for spec in interface.inputs:
        if problem := _problem(deployment, spec):
            raise EngineryError(
                f"nvinfer cannot use the input '{spec.name}': {problem}.",
                "Export the model with that input as a constant, or as float32 of shape [batch, values].",
            )
    for output in interface.outputs:
        problem = _problem(deployment, output)
        if not problem and deployment.is_sized_by_data(output):
            problem = f"its shape {list(output.shape)} has a size that depends on the data"
        if problem:
            raise EngineryError(
                f"nvinfer cannot use the output '{output.name}': {problem}.",
                "Leave it out of the model's 'outputs', or name a tensor from before the step that makes it.",
            )


def _problem(deployment: Deployment, tensor: Tensor) -> str:
    """nvinfer takes the first axis for the batch, and sizes a buffer by the product of the others."""
    batch, first, is_old = deployment.interface.batch, tensor.shape[:1], deployment.deepstream < (8, 0)
    if first != (BATCH,) and not (batch.min == batch.max and first == (batch.max,)):
        return f"its shape {list(tensor.shape)} doesn't start with the batch"
    if 0 in tensor.shape:
        return f"its shape {list(tensor.shape)} is empty"
    if is_old and len(tensor.shape) == 1:
        return "DeepStream before 8 aborts on a tensor that has no axis but the batch"
    if tensor.dtype not in _TYPES and (is_old or tensor.dtype not in _TYPES_FROM_8):
        return f"this DeepStream has no {tensor.dtype}"
    return ""
