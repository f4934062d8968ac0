"""A FAKE CUDA driver, whose device memory is the host's. Real GPUs are covered by benchmarks/gpu_kits.py."""

import ctypes
import os
import time


class FakeDriver:
    def __init__(self, world):
        self._world, self._blocks, self._events = world, {}, {}
        self._queued = []

    def __getattr__(self, name):
        """Every call succeeds; those with a result put it where the first arguments point."""
        work = getattr(type(self), "_" + name, lambda *arguments: None)

        def call(*arguments):
            if "Mem" in name:
                with open(os.environ["FAKE_WORLD"] + ".calls", "a") as file:  # noqa: PTH123
                    print(name, arguments[2].value if "cpy" in name else 0, file=file)
            return work(self, *(getattr(each, "_obj", each) for each in arguments)) or 0

        return call

    def _cuDeviceGetName(self, text, *_):
        text.value = b"Fake GPU"

    def _cuDeviceGetPCIBusId(self, text, *_):
        text.value = self._world["bus"].encode()

    def _cuDeviceGetAttribute(self, result, attribute, _):
        major, minor = map(int, self._world.get("compute_capability", "8.7").split("."))
        result.value = {18: int(self._world.get("integrated", False)), 75: major, 76: minor}[attribute]

    def _cuMemGetInfo_v2(self, free, total):
        total.value = 8 << 30
        free.value = (6 << 30) - sum(map(len, self._blocks.values()))

    def _cuMemAlloc_v2(self, result, size, *_):
        block = ctypes.create_string_buffer(size.value)
        result.value = ctypes.addressof(block)
        self._blocks[result.value] = block

    def _cuMemFree_v2(self, address):
        del self._blocks[address.value]

    def _cuMemcpyHtoD_v2(self, target, source, size, *_):
        ctypes.memmove(target.value, source.value, size.value)

    _cuMemcpyDtoH_v2 = _cuMemcpyHtoDAsync_v2 = _cuMemcpyHtoD_v2
    _cuMemHostAlloc, _cuMemFreeHost = _cuMemAlloc_v2, _cuMemFree_v2

    def _cuMemcpyDtoHAsync_v2(self, target, source, size, _):
        """Its bytes arrive only once the stream is waited for."""
        self._queued.append((target.value, ctypes.string_at(source.value, size.value), size.value))

    def _cuStreamSynchronize(self, _):
        while self._queued:
            ctypes.memmove(*self._queued.pop(0))

    def _cuEventCreate(self, result, _):
        result.value = len(self._events) + 1
        self._events[result.value] = 0

    _cuStreamCreate = _cuEventCreate

    def _cuEventRecord(self, event, _):
        self._events[event.value] = time.perf_counter()

    def _cuEventElapsedTime(self, result, start, end):
        result.value = 1000 * (self._events[end.value] - self._events[start.value])
