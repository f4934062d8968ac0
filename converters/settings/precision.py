"""These settings name the calibration data, the range method and the accuracy budget."""

from typing import Literal

from pydantic import Field, NonNegativeInt

from converters.precision.formats.number_format import Form
from converters.precision.formats.table import PrecisionName
from converters.settings.base import Choice, InputPath, Settings

Precision = Choice[PrecisionName]


class Sampling(Settings):
    """The part of `calibration` that the statistics depend on. The method is not in it."""

    data: InputPath | None = None
    """The samples to calibrate on: a folder of images, a text file that lists them, `.npy`/`.npz` arrays of
    model input, or a data set (a data.yaml, a COCO JSON file or class folders), for its training part."""
    device: Choice[Literal["cpu", "cuda"]] = "cpu"
    """Where ONNX Runtime gathers the statistics."""


class Calibration(Sampling):
    method: Choice[Literal["auto", "minmax", "entropy", "mse", "percentile"]] = "auto"
    """How each tensor's range is chosen. `auto` takes `mse`, unless `minmax` simulates clearly better."""
    percentile: float = Field(99.99, gt=50, le=100)
    """The share of a tensor's values, in percent, that the `percentile` method leaves unclipped."""
    tune_weights: bool | None = None
    """Adjusts the weights to lose less in INT8: it equalises channels, rounds with error feedback and
    corrects biases. By default only `method: auto` tries it."""
    cache: InputPath | None = None
    """Your own TensorRT calibration cache, in place of a method. `data` fills its gaps and checks it."""


class Validation(Settings):
    data: InputPath
    """Samples to judge accuracy on, in the same forms as `calibration.data`. A data set gives its
    validation part and its labels."""
    masks: InputPath | None = None
    """A folder of class maps for `task: semantic`: pictures of class ids, named like their photos."""
    ignore: NonNegativeInt | Choice[Literal["none"]] = 255
    """The value that marks a class map's unlabelled pixels."""


ABSOLUTE_LIMITS = ("top1", "map", "mask_map", "keypoint_map", "miou")
"""The limits on a figure that is measured against labels, and not against the float model."""


class Accuracy(Settings):
    """The accuracy budget. A limit that you set replaces the default rule of its kind."""

    sqnr_db: float | None = Field(None, ge=0)
    """The lowest signal-to-noise ratio against FP32 that any output may have, in decibels. The default is 15,
    measured before any final Softmax or Sigmoid."""
    agreement: float | None = Field(None, ge=0, le=1)
    """The share of samples that must keep FP32's top class. The default is 0.85, and forgives near ties."""
    top1: float | None = Field(None, ge=0, le=1)
    """The lowest top-1 accuracy, as a share of 1. Needs labels. Default: clearly above chance."""
    top1_drop: float | None = Field(None, ge=0, le=1)
    """How far top-1 accuracy may fall below FP32's, as a share of 1. Needs labels."""
    matched_detections: float | None = Field(None, ge=0, le=1)
    """The share of clear detections that FP32 and the engine must both find. Default: 0.8."""
    retain: float | None = Field(None, ge=0, le=1)
    """The share of the float model's main metric (top-1, mAP or mIoU) that a build must keep. Without it,
    INT8 and FP8 aim at 0.99, and do not fail for missing that."""
    map: float | None = Field(None, ge=0, le=1)
    """The lowest mAP of the boxes, as a share of 1. Needs labels. Default: clearly above nothing."""
    mask_map: float | None = Field(None, ge=0, le=1)
    """The same for masks."""
    keypoint_map: float | None = Field(None, ge=0, le=1)
    """The same for keypoints."""
    miou: float | None = Field(None, ge=0, le=1)
    """The lowest mean IoU, as a share of 1. Needs class maps. Default: clearly above a constant guess."""

    @property
    def asked(self) -> list[str]:
        """The limits that must be measured. A lower limit of 0 only lifts the default rule."""
        return [name for name, limit in self if (limit is not None if name == "top1_drop" else limit)]


class CalibrateSettings(Settings):
    calibration: Sampling
    hold_out: bool = True
    """Whether part of the data is kept back, because the model has no validation data."""
    validation_part: bool = False
    """Whether the data's own validation part, if it has one, judges the model. Then nothing is kept back."""


class PlanSettings(Settings):
    calibration: Calibration = Calibration()
    """The data and method of INT8 calibration."""
    validation: Validation | None = None
    """The data that accuracy is measured on. By default a part of the calibration data is held out for it."""
    accuracy: Accuracy = Accuracy()
    """Limits what FP16 and INT8 may lose against FP32, and sets the metric that all must reach."""


class MeasureSettings(Settings):
    calibration: Sampling = Sampling()
    """It has data only where there is no validation data."""
    validation: Validation | None = None
    calibrates: bool = False
    """Whether calibration takes its samples from the same data."""
    labels: InputPath | tuple[str, ...] | None = None

    @classmethod
    def for_plans(cls, plans: PlanSettings) -> "MeasureSettings":
        data, validation = plans.calibration.data, plans.validation
        if not validation:
            return cls(calibration=Sampling.model_construct(data=data), calibrates=True)
        return cls(validation=validation, calibrates=validation.data == data)


class Scheme(Settings):
    """A scheme is how a target computes. Targets with equal schemes share a plan; FP32 has only checks."""

    precision: PrecisionName
    form: Form | None = None
    """None for a float precision. For `nvdla` no weight may change, and no layer can be kept in float."""
    qdq_for: tuple[str, ...] = ()
    """Operators with which a graph takes Q/DQ in place of `form`."""
    may_take_qdq: bool = False
    """Whether a model that loses too much from a cache gets Q/DQ."""
    tensorrt_8: bool = False
    """Whether it is for TensorRT 8 or earlier, which builds some forms of INT8 wrongly, or not at all."""
    rtx: bool = False
    """Whether Q/DQ is for TensorRT-RTX, which makes other kernels of it."""
