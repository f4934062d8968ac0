"""A session runs a graph in ONNX Runtime."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime

from converters.errors import EngineryError
from converters.graph.files import save_graph, weight_bytes
from converters.predictor.runner import Arrays, Runner

# Protobuf copies the weights several times over.
_WEIGHTS_APART_FROM = 16 << 20
_CUDA = "CUDAExecutionProvider"
_CUDA_FIX = "Install onnxruntime-gpu in place of onnxruntime, or set calibration.device to cpu."


class CannotRun(EngineryError):
    """ONNX Runtime refused to load the graph, or failed while running it."""


def cores() -> int:
    """The cores that this process may use, which in a container can be fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _cuda_provider() -> tuple[str, dict[str, str]]:
    if _CUDA not in onnxruntime.get_available_providers():
        raise CannotRun("This ONNX Runtime has no CUDA provider.", _CUDA_FIX)
    onnxruntime.preload_dlls()
    # TF32 and kernels chosen by timing would each change the numbers.
    return _CUDA, {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}


class Session(Runner):
    """This runner is ONNX Runtime. Turn `optimize` off for a Q/DQ graph, whose numbers the optimiser changes.

    `in_order` runs each node as early as it can, so that a tensor is read while it is in the CPU's cache.
    """

    def __init__(
        self,
        graph: Path | ir.Model,
        *,
        optimize: bool = True,
        threads: int | None = None,
        cuda: bool = False,
        in_order: bool = False,
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = threads or cores()
        # Spinning threads starve the other workers of a parallel build.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if in_order:
            options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        providers = [*([_cuda_provider()] if cuda else []), "CPUExecutionProvider"]
        if isinstance(graph, ir.Model):
            graph = self._serialized(graph)
        try:
            self._session = onnxruntime.InferenceSession(graph, options, providers=providers)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            # The text may end up in a manifest, which holds no path.
            reason = str(error).replace(str(graph), graph.name)
            raise CannotRun(f"ONNX Runtime cannot load the graph: {reason}") from error
        if cuda and _CUDA not in self._session.get_providers():  # it falls back to the CPU unasked
            raise CannotRun("ONNX Runtime's CUDA provider did not start; the log says why.", _CUDA_FIX)
        self.outputs: list[str] = [output.name for output in self._session.get_outputs()]

    def _serialized(self, model: ir.Model) -> Path:
        self._folder = tempfile.TemporaryDirectory(prefix="enginery-")
        path = Path(self._folder.name) / "graph.onnx"
        save_graph(model, path, weights_apart=weight_bytes(model) >= _WEIGHTS_APART_FROM)
        return path

    def run(self, feeds: Mapping[str, np.ndarray], outputs: Sequence[str] | None = None) -> Arrays:
        names = list(outputs or self.outputs)
        try:
            return dict(zip(names, self._session.run(names, dict(feeds)), strict=True))
        except Exception as error:
            raise CannotRun(f"ONNX Runtime cannot run the graph: {error}") from error
