"""How a target computes in a low precision, which decides the plan that it shares with others."""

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
    if precision == "fp16":
        return Scheme(precision="fp16")
    form = int8_form(platform, options)
    if options.int8 is None and options.dla is None and fails_on_calibrated_topk(platform):
        return Scheme(precision="int8", form=form, qdq_for=TOPK_OPERATORS)
    return Scheme(precision="int8", form="nvdla" if platform.builder == "nvdla" else form)
