"""A simulation runs a precision plan on the CPU."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from converters.evaluate.runtime import Session
from converters.precision.record import Plan
from converters.precision.simulation import simulated


class Simulation(Session):
    """This runner rounds as the plan's engine would. It takes one thread, as batches run side by side."""

    def __init__(
        self, model: ir.Model, plan: Plan, rounded_weights: Mapping[str, np.ndarray] | None = None
    ) -> None:
        super().__init__(simulated(model, plan, rounded_weights), optimize=False, threads=1)
