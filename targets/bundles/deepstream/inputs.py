"""This module says how nvinfer must turn a frame into the model's input."""

from converters.errors import EngineryError
from converters.graph.interface import Input
from converters.settings.preprocess import Preprocess
from targets.bundles.deepstream.keyfile import Group
from targets.bundles.deployment import Deployment

_COLORS = {"rgb": 0, "bgr": 1, "gray": 2}
_FILTERS = {"nearest": 0, "bilinear": 1, "bicubic": 2, "area": 3, "lanczos": 4}
_ON_THE_GPU = 1
_VIC_RATIO, _LARGEST_FRAME = 16, (2160, 3840)
_ON_OBJECTS = "2"


def input_properties(deployment: Deployment, warnings: list[str]) -> Group:
    """nvinfer computes `net-scale-factor` × (pixel - offset)."""
    picture = _picture(deployment)
    channels, height, width = picture_size(deployment)
    if channels not in (1, 3):
        raise EngineryError(
            f"nvinfer feeds 1 or 3 channels, but the input '{picture.name}' has {channels}.",
            "Remove 'deepstream' from this target's bundles.",
        )
    if not picture.preprocess and picture.range and tuple(picture.range) != (0, 255):
        raise EngineryError(
            f"nvinfer would feed pixels of 0..255, but the range of '{picture.name}' is "
            f"{list(picture.range)}.",
            "Give the model the `preprocess` that it was trained with.",
        )
    if not picture.preprocess:
        warnings.append("The model has no 'preprocess', so nvinfer is set to feed it raw pixels of 0..255.")
    preprocess = picture.preprocess or Preprocess()
    if len(set(preprocess.std)) > 1:
        raise EngineryError(
            f"nvinfer has one scale factor for all channels, but preprocess.std is {list(preprocess.std)}.",
            "Set preprocess.fold: true, which moves the normalisation into the graph.",
        )
    properties: Group = {
        "infer-dims": (channels, height, width),
        "model-color-format": _COLORS[preprocess.color or ("gray" if channels == 1 else "rgb")],
        "net-scale-factor": 1 / preprocess.std[0],
        "offsets": (preprocess.mean * channels)[:channels],
        "scaling-filter": _FILTERS[preprocess.filter],
    }
    if not _suits_the_vic(deployment, preprocess):
        properties["scaling-compute-hw"] = _ON_THE_GPU
    if deployment.deepstream >= (6, 0):
        properties["network-input-order"] = int(picture.layout == "nhwc")
    return properties | _resizing(deployment, preprocess, warnings)


def picture_size(deployment: Deployment) -> tuple[int, ...]:
    """The channels, height and width that nvinfer feeds."""
    picture = _picture(deployment)
    shape = deployment.interface.shape_at(picture, "opt")[1:]
    return shape if picture.layout == "nchw" else (shape[2], *shape[:2])


def _suits_the_vic(deployment: Deployment, preprocess: Preprocess) -> bool:
    """A Jetson's default scaler has two of the filters, and fails beyond 16 times either way."""
    sides = zip(_LARGEST_FRAME, picture_size(deployment)[1:], strict=True)
    return (
        preprocess.filter in ("nearest", "bilinear")
        and all(frame <= _VIC_RATIO * side for frame, side in sides)
        and str(deployment.nvinfer.properties.get("process-mode")) != _ON_OBJECTS
    )


def _picture(deployment: Deployment) -> Input:
    picture, *others = deployment.interface.inputs
    if not picture.layout:
        raise EngineryError(
            f"nvinfer feeds pictures to a model's first input, but '{picture.name}' is not one: "
            f"its shape is {list(picture.shape)}.",
            "Remove 'deepstream' from this target's bundles, or give the model other targets.",
        )
    if picture.dtype != "float32":
        raise EngineryError(
            f"nvinfer feeds float32, but the input '{picture.name}' is {picture.dtype}.",
            f"Set inputs.{picture.name}.dtype: float32.",
        )
    if picture.layout == "nhwc" and deployment.deepstream < (6, 0):
        raise EngineryError(
            f"DeepStream before 6 feeds only NCHW, but '{picture.name}' is NHWC.",
            f"Set inputs.{picture.name}.layout: nchw.",
        )
    if others and not deployment.nvinfer.parser_library:
        raise EngineryError(
            f"nvinfer feeds only the first input, but the model also has '{others[0].name}'.",
            "Fill the others in NvDsInferInitializeInputLayers of your deepstream.parser_library.",
        )
    return picture


def _resizing(deployment: Deployment, preprocess: Preprocess, warnings: list[str]) -> Group:
    if preprocess.resize in ("crop", "squash"):
        raise EngineryError(
            "nvinfer cannot crop the centre, so the engine would see other pictures than were measured.",
            "Set preprocess.resize: stretch, which is what nvinfer does.",
        )
    if preprocess.resize != "letterbox":
        return {"maintain-aspect-ratio": 0}
    if preprocess.pad:
        raise EngineryError(
            f"nvinfer pads with black, but preprocess.pad is {preprocess.pad}, so the engine would see other "
            "pictures than were measured.",
            "Remove preprocess.pad, or set it to 0.",
        )
    properties: Group = {"maintain-aspect-ratio": 1}
    if deployment.deepstream >= (6, 0):
        properties["symmetric-padding"] = int(preprocess.align == "center")
    elif preprocess.align == "center":
        warnings.append("Before DeepStream 6, nvinfer pads on the right and below, not on both sides.")
    if deployment.deepstream >= (6, 1):  # or it drops each box that reaches into the lower bar
        properties["crop-objects-to-roi-boundary"] = 1
    return properties
