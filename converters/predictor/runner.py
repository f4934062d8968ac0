"""A runner executes a model: in ONNX Runtime, as the simulation of a precision plan, or as an engine."""

from abc import ABC, abstractmethod
from typing import Dict, Mapping, Sequence, Tuple

import numpy as np

Arrays = Dict[str, np.ndarray]
Outputs = Mapping[str, np.ndarray]
Pairs = Sequence[Tuple[Outputs, Outputs]]
"""The expected and the actual outputs of each run."""


class Runner(ABC):
    """A runner is a loaded model."""

    @abstractmethod
    def run(self, feeds: Mapping[str, np.ndarray]) -> Arrays:
        """The outputs for one batch of inputs, both by name."""
