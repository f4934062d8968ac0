"""This module makes all the changes to a graph that a tuned plan asks for."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from converters.precision.record import Plan
from converters.precision.tuning.adjustments import tune_layers
from converters.precision.tuning.rescaling import apply_rescaling


def apply_tuning(
    model: ir.Model, plan: Plan, rounded_weights: Mapping[str, np.ndarray] | None = None
) -> None:
    tune_layers(model, plan, rounded_weights)
    if plan.rescaled:
        apply_rescaling(model, plan)
