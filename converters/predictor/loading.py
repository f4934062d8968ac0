"""This module loads a build's engine, or says what is different here from where it was built."""

import ctypes
import functools
import importlib
import sys
from typing import Any, NamedTuple, Sequence

from converters.errors import EngineryError

from .cuda import CudaError
from .folder import BuildFolder, Engine
from .pinned import PinningGpu

_RTX_API = (11, 0)
_RTX_GPUS = ("8.0", "8.6", "8.9", "12.0", "12.1")
_THOR = {"10.1", "11.0"}  # one GPU, which CUDA 13 renumbered
_FIX = "Run it where those are the same, or build for this machine: `enginery targets` lists the choices."


class Loaded(NamedTuple):
    trt: Any
    version: tuple
    """The release of the classic API that `trt` offers."""
    gpu: PinningGpu
    runtime: Any
    """It must outlive the engine."""
    engine: Any
    where: str
    sides: str
    """A sentence that names the TensorRT and the GPU of the build, and those of this machine."""


def load_engine(folder: BuildFolder, file: Engine, plugins: Sequence[str] = ()) -> Loaded:
    rtx = folder.setting("prepare", "platform", "builder") == "rtx"
    title, built = "TensorRT-RTX" if rtx else "TensorRT", _built_for(folder, file, rtx)
    trt = _imported("tensorrt_rtx" if rtx else "tensorrt", f"{title} {built}")
    try:
        gpu = PinningGpu()
    except CudaError as error:
        fix = "Check the driver, and that this user may use it (on a Jetson, the group 'video')."
        raise EngineryError(f"The engine needs a GPU, and none can be used here: {error}.", fix) from error
    where = f"{title} {trt.__version__} on {gpu.name}"
    sides = (
        f"The engine is for {title} {built}. "
        f"This machine has {where} (compute capability {gpu.compute_capability})."
    )
    if not (_fits_version(folder, file, trt.__version__) and _fits_gpu(folder, file, gpu, rtx)):
        raise EngineryError(sides, _FIX)
    version = _RTX_API if rtx else _numbers(trt.__version__)
    gpu.open()
    for library in (*folder.plugins, *plugins):
        _load_plugin(library, trt, version)
    trt.init_libnvinfer_plugins(_logger(trt), "")
    try:
        runtime = trt.Runtime(_logger(trt))
    except TypeError as error:  # which is how the bindings refuse to make one
        cause = f"{title} cannot start with this driver, which is for CUDA {gpu.cuda}. {sides}"
        raise EngineryError(cause, "Its log above says why. A newer driver may be needed.") from error
    if version >= (8,) and folder.dla is not None:
        runtime.DLA_core = folder.dla
    if version >= (8, 6) and folder.setting("kit", "builder", "version_compatible"):
        runtime.engine_host_code_allowed = True  # such an engine carries its own runtime
    engine = runtime.deserialize_cuda_engine(file.path.read_bytes())
    if engine is None:
        raise EngineryError(f"{title} cannot load {file.path}; its log above says why. {sides}", _FIX)
    return Loaded(trt, version, gpu, runtime, engine, where, sides)


@functools.lru_cache()
def _logger(trt: Any) -> Any:
    """TensorRT keeps using the first logger that it was given, so that one must never be freed."""
    return trt.Logger(trt.Logger.WARNING)


def _imported(module: str, built: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise EngineryError(
            f"The engine is for {built}, but {sys.executable} cannot import {module}: {error}.",
            "Use the interpreter that built it. On a Jetson, apt install python3-libnvinfer.",
        ) from error


def _numbers(version: str) -> tuple:
    return tuple(int(part) for part in version.split(".") if part.isdigit())


def _rtx_gpus(folder: BuildFolder) -> Sequence[str]:
    named = folder.setting("prepare", "platform", "compute_capability")
    return (named,) if named else _RTX_GPUS


def _built_for(folder: BuildFolder, file: Engine, rtx: bool) -> str:
    version = file.tensorrt or folder.setting("prepare", "platform", "tensorrt") or "of an unknown version"
    if rtx:
        return f"{version} on a GPU of compute capability {', '.join(_rtx_gpus(folder))}"
    return version + (
        " on {name} (compute capability {compute_capability})".format(**file.device) if file.device else ""
    )


def _fits_version(folder: BuildFolder, file: Engine, here: str) -> bool:
    """TensorRT itself judges the close cases. It may crash on an engine of another release."""
    if not file.tensorrt:
        return True
    if folder.setting("kit", "builder", "version_compatible"):
        return _numbers(here)[:2] >= _numbers(file.tensorrt)[:2]
    return _numbers(here)[:2] == _numbers(file.tensorrt)[:2]


def _fits_gpu(folder: BuildFolder, file: Engine, gpu: PinningGpu, rtx: bool) -> bool:
    if rtx:
        return gpu.compute_capability in _rtx_gpus(folder)
    if not file.device or folder.setting("kit", "builder", "hardware_compatibility") == "ampere_plus":
        return True
    both = {file.device["compute_capability"], gpu.compute_capability}
    return len(both) == 1 or both == _THOR


def _load_plugin(library: str, trt: Any, version: tuple) -> None:
    try:
        handle = ctypes.CDLL(library, mode=ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise EngineryError(
            f"The engine's plugin library '{library}' cannot be loaded: {error}.",
            "Put it there, built for this machine and this TensorRT.",
        ) from error
    # Older libraries register their plugins as they load; newer ones wait to be asked.
    if version >= (8, 6) and (hasattr(handle, "getCreators") or hasattr(handle, "getPluginCreators")):
        registry = trt.get_plugin_registry()
        registry.load_library(library)
