"""A plan's arithmetic as a float graph that ONNX Runtime can run, with optimisation off."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from converters.precision.fp16.casts import computing_nodes, fp32_nodes, simulate_fp16
from converters.precision.quantization.placement import place_plan
from converters.precision.quantization.qdq import simulate_int8
from converters.precision.record import Plan
from converters.precision.tuning.adjustments import apply_tuning


def simulated(
    model: ir.Model, plan: Plan, rounded_weights: Mapping[str, np.ndarray] | None = None
) -> ir.Model:
    """A copy of the model, whose types must have been inferred. In INT8, what stays in float is FP32 here."""
    copy = model.clone()
    if plan.form is None:
        full = fp32_nodes(copy.graph, plan)
        simulate_fp16(copy, dict.fromkeys(node for node in computing_nodes(copy) if node not in full))
    elif plan.method != "trained":
        apply_tuning(copy, plan.tuning, rounded_weights)
        simulate_int8(copy, place_plan(copy.graph, plan), plan.ranges)
    return copy
