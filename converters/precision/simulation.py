"""A simulation is a plan's arithmetic as a graph that ONNX Runtime can run, with optimisation off."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from converters.cleanup.passes.old_opset import convert_opset
from converters.precision.fp16.casts import computing_nodes, fp32_nodes, simulate_fp16
from converters.precision.quantization.placement import place_plan
from converters.precision.quantization.qdq import simulate_quantization
from converters.precision.record import Plan
from converters.precision.tuning.apply import apply_tuning


def simulated(
    model: ir.Model, plan: Plan, rounded_weights: Mapping[str, np.ndarray] | None = None
) -> ir.Model:
    """A copy of the model, whose types must have been inferred. Beside quantized layers, float is FP32."""
    copy = model.clone()
    if plan.form is None:
        full = fp32_nodes(copy.graph, plan)
        simulate_fp16(copy, dict.fromkeys(node for node in computing_nodes(copy) if node not in full))
    elif plan.method != "trained":
        if copy.opset_imports[""] < plan.number_format.opset:
            convert_opset(copy, plan.number_format.opset)
        apply_tuning(copy, plan, rounded_weights)
        simulate_quantization(copy, place_plan(copy.graph, plan), plan.ranges, plan.number_format)
    return copy


def rescaled(model: ir.Model, plan: Plan) -> ir.Model:
    """A copy of the model with only that part of the tuning which leaves its results as they were."""
    copy, lossless = model.clone(), {"bias": (), "rounded": False}
    tuning = {name: change.model_copy(update=lossless) for name, change in plan.tuning.items()}
    apply_tuning(copy, plan.replace(tuning=tuning))
    return copy
