"""The engine runner executes a TensorRT engine on the GPU, and times it."""

import time
from typing import Any, Dict, List, Mapping, Optional

import numpy as np

from .cuda import EngineError, Gpu
from .runner import Arrays, Runner

_DTYPES = {"FLOAT": "float32", "HALF": "float16"}
_WARM_UP_SECONDS, _TIMED_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 0.2, 1.0, 20, 2000


class EngineRunner(Runner):
    """This runner hides that 8.5 replaced numbered bindings with named tensors.

    `trt` is TensorRT's module, and `version` the release of the classic API that it offers.
    """

    def __init__(self, trt: Any, version: tuple, gpu: Gpu, engine: Any) -> None:
        self._trt, self._version, self._gpu, self._engine = trt, version, gpu, engine
        self.context = engine.create_execution_context()
        if self.context is None:
            raise EngineError("TensorRT cannot create an execution context")
        self._stream = gpu.stream()
        self._addresses: Dict[str, int] = {}
        self._allocators: Dict[str, Any] = {}
        if version >= (8, 5):
            self._names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
            self._inputs = [n for n in self._names if engine.get_tensor_mode(n) == trt.TensorIOMode.INPUT]
            kinds = [engine.get_tensor_dtype(name) for name in self._names]
        else:
            self._names = [engine.get_binding_name(index) for index in range(engine.num_bindings)]
            self._inputs = [name for index, name in enumerate(self._names) if engine.binding_is_input(index)]
            kinds = [engine.get_binding_dtype(index) for index in range(engine.num_bindings)]
        # trt.nptype uses names that numpy has since dropped.
        words = (str(kind).rpartition(".")[2] for kind in kinds)
        self._dtypes = {n: np.dtype(_DTYPES.get(word, word.lower())) for n, word in zip(self._names, words)}

    def run(self, feeds: Mapping[str, np.ndarray]) -> Arrays:
        shapes = self._bind(feeds)
        self._enqueue()
        self._gpu.synchronize()
        outputs = {}
        for name, shape in shapes.items():
            allocator = self._allocators.get(name)
            outputs[name] = np.empty(allocator.shape if allocator else shape, self._dtypes[name])
            if outputs[name].size:
                self._gpu.download(outputs[name], allocator.address if allocator else self._addresses[name])
        return outputs

    def latencies(self, feeds: Mapping[str, np.ndarray]) -> List[float]:
        """Milliseconds on the device for each of many runs, without the copies to and from it."""
        gpu = self._gpu
        self._bind(feeds)
        start, end = gpu.event(), gpu.event()
        for seconds, fewest in ((_WARM_UP_SECONDS, 3), (_TIMED_SECONDS, _FEWEST_RUNS)):
            times: List[float] = []
            until = time.monotonic() + seconds
            while len(times) < fewest or (time.monotonic() < until and len(times) < _MOST_RUNS):
                gpu.record(start, self._stream)
                self._enqueue()
                gpu.record(end, self._stream)
                gpu.synchronize()
                times.append(gpu.milliseconds(start, end))
        return times

    def runs_per_second(self, count: int) -> float:
        """With the runs queued back to back, on the inputs that were bound last."""
        started = time.perf_counter()
        for _ in range(count):
            self._enqueue()
        self._gpu.synchronize()
        return count / (time.perf_counter() - started)

    def _bind(self, feeds: Mapping[str, np.ndarray]) -> Dict[str, tuple]:
        """Uploads the inputs and makes room for the outputs, whose shapes it returns."""
        for address in self._addresses.values():
            self._gpu.free(address)
        self._addresses = {}
        for name in self._inputs:
            array = np.require(feeds[name], self._dtypes[name], "C")
            self._set_shape(name, array.shape)
            self._gpu.upload(self._allocate(name, array.nbytes), array)
        shapes = {name: self._shape(name) for name in self._names if name not in self._inputs}
        for name, shape in shapes.items():
            if min(shape, default=0) < 0:
                self._allocate_later(name)
            else:
                # Stale results from an earlier run must not pass for those of this one.
                poison = np.full(int(np.prod(shape)) * self._dtypes[name].itemsize, 0xFF, np.uint8)
                self._gpu.upload(self._allocate(name, poison.nbytes), poison)
        return shapes

    def _allocate(self, name: str, size: int) -> int:
        self._addresses[name] = self._gpu.allocate(size)
        if self._version >= (8, 5):
            self.context.set_tensor_address(name, self._addresses[name])
        return self._addresses[name]

    def _allocate_later(self, name: str) -> None:
        """For an output whose size depends on the data."""
        trt, version, gpu = self._trt, self._version, self._gpu
        if version >= (8, 5) and name not in self._allocators:

            class Allocator(trt.IOutputAllocator):  # type: ignore[name-defined]
                address, size = 0, -1
                shape: Optional[tuple] = None

                def reallocate_output(self, name: str, memory: Any, size: int, *rest: Any) -> int:
                    if size > self.size:
                        self.address, self.size = gpu.allocate(size), size
                    return self.address

                reallocate_output_async = reallocate_output

                def notify_shape(self, name: str, shape: Any) -> None:
                    self.shape = tuple(shape)

            self._allocators[name] = Allocator()
            self.context.set_output_allocator(name, self._allocators[name])

    def _set_shape(self, name: str, shape: tuple) -> None:
        if self._version >= (8, 5):
            accepted = self.context.set_input_shape(name, shape)
        else:
            index = self._names.index(name)
            fixed = tuple(self._engine.get_binding_shape(index)) == shape
            accepted = fixed or self.context.set_binding_shape(index, shape)
        if not accepted:
            raise EngineError(f"The engine refuses the shape {list(shape)} for its input '{name}'")

    def _shape(self, name: str) -> tuple:
        if self._version >= (8, 5):
            return tuple(self.context.get_tensor_shape(name))
        return tuple(self.context.get_binding_shape(self._names.index(name)))

    def _enqueue(self) -> None:
        if self._version >= (8, 5):
            queued = self.context.execute_async_v3(self._stream)
        else:
            bindings = [self._addresses[name] for name in self._names]
            queued = self.context.execute_async_v2(bindings, self._stream)
        if not queued:
            raise EngineError("The engine failed to run")
