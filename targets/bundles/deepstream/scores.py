"""This module holds a classifier's or a segmenter's scores to what DeepStream's own parsers need."""

import numpy as np

from converters.errors import EngineryError
from converters.graph.interface import Tensor
from converters.graph.operators import RESHAPES
from targets.bundles.deepstream.inputs import picture_size
from targets.bundles.deepstream.keyfile import Group
from targets.bundles.deployment import Deployment
from targets.kit.script import files

OWN_PARSER = "name your own deepstream.parser, or set deepstream.network: other"
ORDER = "segmentation-output-order"

_KEEPS_VALUES = RESHAPES | {"Cast", "Resize"}
_NO_SCORES = {
    **dict.fromkeys(("ArgMax", "ArgMin"), "holds class ids"),
    **dict.fromkeys(("Log", "LogSoftmax"), "holds logarithms, and nvinfer drops every score up to 0"),
}
_UP_TO_ONE = ("Sigmoid", "HardSigmoid", "Softmax", "Clip", "Greater", "GreaterOrEqual", "Round")


def last_operator(deployment: Deployment, output: Tensor) -> str:
    """The one that gave the output its values."""
    node = deployment.values[output.name].producer()
    while node and node.op_type in _KEEPS_VALUES and node.inputs[0]:
        node = node.inputs[0].producer()
    return node.op_type if node else ""


def require_scores(deployment: Deployment, output: Tensor) -> None:
    operator = last_operator(deployment, output)
    if operator in _NO_SCORES:
        raise EngineryError(
            f"nvinfer picks each class from float32 scores, but '{output.name}' {_NO_SCORES[operator]}.",
            f"Name the tensor from before the {operator} in the model's 'outputs', or {OWN_PARSER}.",
        )


def segmentation_properties(deployment: Deployment) -> Group:
    """nvinfer gives each pixel of the first output its best class, if that is above the threshold."""
    output, release = deployment.interface.outputs[0], deployment.deepstream
    otherwise = OWN_PARSER if release >= (8, 0) else "set deepstream.network: other"
    require_scores(deployment, output)
    read = deployment.interface.outputs if release >= (8, 0) else (output,)
    for tensor in read:
        if tensor.dtype != "float32" or len(output.shape) != 4:
            raise EngineryError(
                "nvinfer segments by float32 class scores of shape [batch, classes, height, width], but "
                f"'{tensor.name}' is {tensor.dtype} of shape {list(tensor.shape)}.",
                f"Name only such a tensor in the model's 'outputs', or {otherwise}.",
            )
    shape = _shape_as_fed(deployment, output)
    is_last = _has_channels_last(deployment, output, shape)
    classes, size = (shape[2], shape[:2]) if is_last else (shape[0], shape[1:])
    if is_last and release < (5, 1):
        raise EngineryError(
            f"DeepStream 5.0 would read the rows of '{output.name}' as classes, which it takes only first.",
            "Name the tensor from before the last Transpose in the model's 'outputs', use DeepStream 5.1 or "
            f"later, or {otherwise}.",
        )
    if release >= (8, 0) and size != (fed := picture_size(deployment)[1:]):
        raise EngineryError(
            f"From DeepStream 8, nvinfer reads masks at the input's size, {list(fed)}, "
            f"but those of '{output.name}' are {list(size)}.",
            f"Export the model with its last resize, or {otherwise}.",
        )
    halfway = classes == 1 and last_operator(deployment, output) in _UP_TO_ONE
    properties: Group = {"num-detected-classes": classes, "segmentation-threshold": 0.5 if halfway else 0}
    return properties | ({ORDER: int(is_last)} if release >= (5, 1) else {})


def _shape_as_fed(deployment: Deployment, output: Tensor) -> tuple[int, ...]:
    """Without the batch, and at the `opt` size of a dynamic input."""
    fixed = tuple(dim for dim in output.shape[1:] if isinstance(dim, int))
    if len(fixed) == len(output.shape) - 1:
        return fixed
    from converters.evaluate.runtime import Session

    interface, reference = deployment.interface, deployment.folder / "reference.onnx"
    feeds = {spec.name: np.zeros(interface.shape_at(spec, "opt"), spec.dtype) for spec in interface.inputs}
    session = Session(reference if reference.exists() else deployment.folder / files.MODEL)
    return session.run(feeds)[output.name].shape[1:]


def _has_channels_last(deployment: Deployment, output: Tensor, shape: tuple[int, ...]) -> bool:
    """Masks have the picture's size or at least its proportions. Where both orders do, the labels decide."""
    stated = deployment.nvinfer.properties.get(ORDER)
    if stated is not None:
        return str(stated).lower() in ("1", "true")
    _, height, width = picture_size(deployment)

    def fit(classes: int, rows: int, columns: int) -> tuple[bool, ...]:
        skew = abs(rows * width - columns * height)
        is_labelled = classes == len(deployment.labels)
        return (rows, columns) == (height, width), skew < max(height, width), is_labelled, not skew

    first, last = fit(*shape), fit(shape[2], *shape[:2])
    if first == last:
        raise EngineryError(
            f"The shape of '{output.name}', {list(output.shape)}, doesn't tell which axis holds the classes.",
            f"Set deepstream.properties.{ORDER} to 0 if they come before the rows, or to 1 if last.",
        )
    return last > first
