"""A platform is a target's board and TensorRT, as looked up in the catalogue."""

from typing import Literal

from converters.precision.formats.table import PrecisionName
from converters.records import Record

OLDEST_TENSORRT = (7, 0)
"""Earlier ONNX parsers have neither dynamic shapes nor the operators of opset 11."""
USUAL_PRECISIONS = ("fp32", "fp16", "int8")
_DEEPSTREAM_SINCE = (("10.9", "8.0"), ("10.0", "7.1"), ("8.0", "6.0"), ("7.2", "5.1"))


def numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".") if part.isdigit())


class Platform(Record):
    """This is all that the stages know of a target's machine. It is part of their cache keys."""

    builder: Literal["tensorrt", "rtx", "nvdla"]
    tensorrt: str | None
    """The version, to as many parts as are known, such as `8.5` or `8.5.2`. None for RTX.
    NVDLA has one only to set the header of its calibration cache."""
    board: str | None = None
    release: str | None = None
    compute_capability: str | None = None
    dla_cores: int = 0
    shared_memory: bool = False
    """Whether the GPU shares its memory with the CPU."""
    memory: int | None = None
    deepstream: str | None = None
    precisions: tuple[PrecisionName, ...] = USUAL_PRECISIONS
    """FP8 need not be listed, since `has_fp8` tells."""
    opset: int | None = None
    """The highest ONNX opset. None for NVDLA, and for a TensorRT that is too old."""
    builds_for_dla: bool = False
    operators: tuple[str, ...] = ()
    """Operators that a config's own catalogue row adds to the packaged table."""
    upgrade: str | None = None
    """For a release that is too old: the one to flash."""

    @property
    def version(self) -> tuple[int, ...]:
        return numbers(self.tensorrt or "")

    @property
    def strongly_typed(self) -> bool:
        """Whether precision comes from the graph's types alone, with no builder flags or calibrator."""
        return self.builder != "nvdla" and self.at_least("11")

    @property
    def has_fp8(self) -> bool | None:
        """Whether the GPU computes in FP8. None where the target doesn't say which GPU it has."""
        if self.compute_capability:
            return numbers(self.compute_capability) >= (8, 9)
        # Thor, the first board with FP8, came after the releases that have TensorRT 10.7.
        return False if self.shared_memory and not self.at_least("10.8") else None

    @property
    def deepstream_release(self) -> tuple[int, ...]:
        """The target's own or, if it names only a TensorRT, the oldest that may come with that."""
        fitting = (release for tensorrt, release in _DEEPSTREAM_SINCE if self.at_least(tensorrt))
        return (*numbers(self.deepstream or next(fitting, "5.0")), 0)[:2]

    @property
    def too_old(self) -> bool:
        return self.builder == "tensorrt" and self.version < OLDEST_TENSORRT[:1]

    @property
    def title(self) -> str:
        """Its name in messages."""
        if self.builder != "tensorrt":
            return "TensorRT-RTX" if self.builder == "rtx" else "NVDLA"
        return f"TensorRT {self.tensorrt}"

    def at_least(self, version: str) -> bool:
        """RTX counts as the newest TensorRT, and `8` as 8.0."""
        return self.builder == "rtx" or (*self.version, 0, 0) >= numbers(version)
