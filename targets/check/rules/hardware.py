"""These rules need no graph and no ML library. They judge the release, precision, INT8 form and DLA."""

from collections.abc import Iterator
from typing import Literal

from converters.precision.formats.fp8 import FP8
from converters.precision.formats.table import FORMATS
from targets.check.blocker import Blocker
from targets.platform import Platform
from targets.settings.graph import GraphOptions

TOPK_OPERATORS = ("ArgMax", "ArgMin", "Hardmax", "Nms", "TopK")
"""What becomes a TopK layer. `Nms` is the clean graph's own node, which lowering may write with one."""


def fails_on_calibrated_topk(platform: Platform) -> bool:
    """Reported on 10.3, as `checkLinks::218`, and gone in 10.7. Q/DQ does not pass through that code."""
    return platform.builder == "tensorrt" and platform.at_least("10.0") and not platform.at_least("10.7")


def lacks_fp8(platform: Platform) -> str:
    gpu = platform.board or platform.release or "The GPU"
    return f"{gpu} has no FP8, which takes compute capability 8.9: Ada, Hopper, Blackwell or Thor."


def int8_form(platform: Platform, options: GraphOptions) -> Literal["cache", "qdq"]:
    return options.int8 or ("qdq" if platform.strongly_typed else "cache")


def hardware_blockers(platform: Platform, options: GraphOptions, precision: str) -> list[Blocker]:
    if not platform.too_old:
        return [*_precision(platform, options, precision), *_dla(platform, options, precision)]
    what = f"{platform.release}, with {platform.title}," if platform.release else platform.title
    cause = f"{what} is too old: engines are built from ONNX, which needs TensorRT 7.0 or later."
    fix = "Install a newer TensorRT, and name it in the target."
    if platform.upgrade:
        name = platform.upgrade.replace("jetpack-", "JetPack ")
        last = f", the last release for {platform.board}" if platform.board else ""
        fix = f"Flash {name}{last}, and set `release: {platform.upgrade}`."
    return [Blocker("", cause, fix, rule="release")]


def _precision(platform: Platform, options: GraphOptions, precision: str) -> Iterator[Blocker]:
    if precision == FP8.name and platform.has_fp8 is False:
        yield Blocker("", lacks_fp8(platform), "Build `int8` or `fp16` for this target.", rule="precision")
    elif precision not in platform.precisions and (precision != FP8.name or platform.builder == "nvdla"):
        has = ", ".join(platform.precisions)
        cause = f"{platform.board} has no {precision.upper()}; it takes {has}."
        yield Blocker("", cause, f"Give this target `precision: [{has}]`.", rule="precision")
    elif (fmt := FORMATS.get(precision)) and platform.opset and platform.opset < fmt.opset:
        cause = f"{fmt.title} needs opset {fmt.opset}, and graphs for {platform.title} have {platform.opset}."
        yield Blocker("", cause, "Use a newer TensorRT, or another `precision`.", rule="precision")
    if precision != "int8" or options.int8 is None:
        return
    if options.int8 == "cache" and platform.strongly_typed:
        cause = f"{platform.title} has no calibrator, so it cannot read a calibration cache."
    elif options.int8 == "qdq" and platform.builder == "nvdla":
        cause = "NVDLA's compiler takes a table of ranges, not a Q/DQ graph."
    elif options.int8 == "qdq" and not platform.at_least("8.0"):
        cause = f"{platform.title} cannot build a Q/DQ graph, which needs TensorRT 8.0."
    elif options.int8 == "qdq" and options.dla is not None and not platform.strongly_typed:
        cause = f"On {platform.title} the DLA takes its INT8 ranges from a cache, not from Q/DQ nodes."
    else:
        return
    yield Blocker("", cause, f"Remove `int8: {options.int8}` from the target.", rule="precision")


def _dla(platform: Platform, options: GraphOptions, precision: str) -> Iterator[Blocker]:
    if options.dla is None:
        return
    machine = platform.board or platform.release
    if not platform.dla_cores:
        lacking = f"{machine} has no DLA that TensorRT drives."
        cause = lacking if machine else "The target names no board with a DLA."
        yield Blocker("", cause, "Remove `dla`, or name a Xavier or Orin `board` that has one.", rule="dla")
        return
    if options.dla >= platform.dla_cores:
        cores = " or ".join(f"`dla: {core}`" for core in range(platform.dla_cores))
        yield Blocker("", f"{machine} has no DLA core {options.dla}.", f"Set {cores}.", rule="dla")
    if not platform.builds_for_dla:
        fix = "Remove `dla`, or use a release with TensorRT 10.7 or earlier, or 11.4.1 on a Jetson AGX Orin."
        yield Blocker("", f"{platform.title} does not build for the DLA of {machine}.", fix, rule="dla")
    if precision not in ("fp16", "int8"):
        fix = "Give this target `precision: [fp16, int8]`, or remove `dla`."
        yield Blocker("", "The DLA computes only in FP16 and INT8.", fix, rule="dla")
