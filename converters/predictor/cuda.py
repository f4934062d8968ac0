"""These are the few calls of the CUDA driver that building and running need, through ctypes."""

import ctypes
import sys
from ctypes import byref, c_float, c_int, c_size_t, c_uint64, c_void_p
from typing import Any, Tuple

_INTEGRATED, _MAJOR, _MINOR = 18, 75, 76


class CudaError(Exception):
    """A call of the driver failed."""


class EngineError(Exception):
    """TensorRT refused to run an engine. Its log says why."""


class Gpu:
    """This is the first visible GPU. It raises `CudaError`, with the reason, if there is none."""

    def __init__(self) -> None:
        library = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
        try:
            self._driver = ctypes.CDLL(library)
        except OSError as error:
            raise CudaError(f"no NVIDIA driver ({library}) is installed") from error
        self._call("cuInit", 0)
        self._device = self._made(c_int, "cuDeviceGet", 0)
        self.name = self._text("cuDeviceGetName")
        self.bus = self._text("cuDeviceGetPCIBusId")
        self.compute_capability = f"{self._attribute(_MAJOR)}.{self._attribute(_MINOR)}"
        self.shared_memory = bool(self._attribute(_INTEGRATED))
        driver = self._made(c_int, "cuDriverGetVersion").value
        self.cuda = f"{driver // 1000}.{driver % 1000 // 10}"

    def open(self) -> None:
        """Joins the context that TensorRT uses. It takes memory, so this waits until the device is ours."""
        self._call("cuCtxSetCurrent", self._made(c_void_p, "cuDevicePrimaryCtxRetain", self._device))

    def memory(self) -> Tuple[int, int]:
        """Free and total bytes."""
        free, total = c_size_t(), c_size_t()
        self._call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value, total.value

    def allocate(self, size: int) -> int:
        return int(self._made(c_uint64, "cuMemAlloc_v2", c_size_t(max(size, 1))).value)

    def free(self, address: int) -> None:
        self._call("cuMemFree_v2", c_uint64(address))

    def upload(self, address: int, array: Any) -> None:
        self._call("cuMemcpyHtoD_v2", c_uint64(address), c_void_p(array.ctypes.data), c_size_t(array.nbytes))
        self.synchronize()  # a copy from pageable memory may return before the device has it

    def download(self, array: Any, address: int) -> None:
        self._call("cuMemcpyDtoH_v2", c_void_p(array.ctypes.data), c_uint64(address), c_size_t(array.nbytes))

    def synchronize(self) -> None:
        self._call("cuCtxSynchronize")

    def stream(self) -> int:
        return int(self._made(c_void_p, "cuStreamCreate", 0).value)

    def event(self) -> int:
        return int(self._made(c_void_p, "cuEventCreate", 0).value)

    def record(self, event: int, stream: int) -> None:
        self._call("cuEventRecord", c_void_p(event), c_void_p(stream))

    def milliseconds(self, start: int, end: int) -> float:
        return float(self._made(c_float, "cuEventElapsedTime", c_void_p(start), c_void_p(end)).value)

    def _attribute(self, attribute: int) -> int:
        return int(self._made(c_int, "cuDeviceGetAttribute", attribute, self._device).value)

    def _text(self, function: str) -> str:
        text = ctypes.create_string_buffer(256)
        self._call(function, text, len(text), self._device)
        return text.value.decode(errors="replace")

    def _made(self, kind: Any, function: str, *arguments: Any) -> Any:
        """Calls a function that returns its result through its first argument."""
        result = kind()
        self._call(function, byref(result), *arguments)
        return result

    def _call(self, function: str, *arguments: Any) -> None:
        status = getattr(self._driver, function)(*arguments)
        if status:
            name = ctypes.c_char_p()
            self._driver.cuGetErrorName(status, byref(name))
            raise CudaError(f"{function} failed with {name.value.decode() if name.value else status}")
