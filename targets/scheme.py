"""A target's scheme says how it computes in a low precision, and so which plan it shares with others."""

from converters.precision.formats.table import FORMATS
from converters.settings.precision import Scheme
from targets.check.blocker import refuse_errors
from targets.check.rules.hardware import (
    TOPK_OPERATORS,
    fails_on_calibrated_topk,
    hardware_blockers,
    int8_form,
)
from targets.platform import Platform
from targets.settings.graph import GraphOptions


def scheme_for(platform: Platform, options: GraphOptions, precision: str) -> Scheme | None:
    """None for FP32, which needs no plan. Raises if the target is too old, or lacks the precision."""
    refuse_errors(hardware_blockers(platform, options, precision))
    if precision == "fp32":
        return None
    if precision not in FORMATS:
        return Scheme(precision=precision)
    if platform.builder == "nvdla":
        return Scheme(precision=precision, form="nvdla")
    form = int8_form(platform, options) if "cache" in FORMATS[precision].forms else "qdq"
    is_open = form == "cache" and options.int8 is None and options.dla is None and platform.at_least("8.0")
    return Scheme(
        precision=precision,
        form=form,
        qdq_for=TOPK_OPERATORS if is_open and fails_on_calibrated_topk(platform) else (),
        may_take_qdq=is_open,
        tensorrt_8=not platform.at_least("10.0"),
        rtx=platform.builder == "rtx",
    )
