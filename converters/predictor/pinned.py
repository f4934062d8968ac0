"""This module adds pinned memory and queued copies to the calls of the CUDA driver."""

import ctypes
from ctypes import c_size_t, c_uint64, c_void_p
from typing import Any, List

import numpy as np

from .cuda import Gpu


class PinningGpu(Gpu):
    """The GPU can copy from and to pinned memory while the CPU does something else."""

    def __init__(self) -> None:
        super().__init__()
        self._context: Any = None
        self._pinned: List[int] = []
        self._allocated: List[int] = []

    def open(self) -> None:
        """Every thread must join the context before it calls the driver."""
        if self._context is None:
            self._context = self._made(c_void_p, "cuDevicePrimaryCtxRetain", self._device)
        self._call("cuCtxSetCurrent", self._context)

    def allocate(self, size: int) -> int:
        self._allocated.append(super().allocate(size))
        return self._allocated[-1]

    def pinned(self, shape: tuple, dtype: Any) -> np.ndarray:
        """An array of zeros, which must not be touched after `release`."""
        count = int(np.prod(shape))
        size = max(count * np.dtype(dtype).itemsize, 1)
        self._pinned.append(self._made(c_void_p, "cuMemHostAlloc", c_size_t(size), 0).value)
        ctypes.memset(self._pinned[-1], 0, size)
        memory: Any = (ctypes.c_char * size).from_address(self._pinned[-1])
        return np.frombuffer(memory, dtype, count).reshape(shape)

    def queue_upload(self, address: int, array: np.ndarray, stream: int) -> None:
        source, size = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
        self._call("cuMemcpyHtoDAsync_v2", c_uint64(address), source, size, c_void_p(stream))

    def queue_download(self, array: np.ndarray, address: int, stream: int) -> None:
        if array.size:
            target, size = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
            self._call("cuMemcpyDtoHAsync_v2", target, c_uint64(address), size, c_void_p(stream))

    def wait(self, stream: int) -> None:
        self._call("cuStreamSynchronize", c_void_p(stream))

    def release(self, stream: int) -> None:
        """Frees the stream and all the memory that was taken."""
        self._call("cuStreamDestroy_v2", c_void_p(stream))
        while self._allocated:
            self.free(self._allocated.pop())
        while self._pinned:
            self._call("cuMemFreeHost", c_void_p(self._pinned.pop()))
