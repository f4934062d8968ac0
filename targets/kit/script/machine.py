"""This module finds the machine's TensorRT and GPU, and refuses them if they are not the target's."""

import ctypes
import importlib
import sys
from pathlib import Path
from typing import Any, NamedTuple, Optional, Tuple

from converters.predictor.cuda import CudaError, Gpu

from .failure import Failure
from .log import Log
from .spec import RTX_API, BuildSpec, Version, parse_version, require_support

_THOR = {"10.1", "11.0"}  # one GPU, which CUDA 13 renumbered


class Machine(NamedTuple):
    trt: Any
    version: Version
    """The release of the classic API that `trt` offers."""
    log: Log
    gpu: Optional[Gpu]
    no_gpu: str
    """Why `gpu` is None."""


class Device(NamedTuple):
    name: str
    compute_capability: str
    memory: int
    shared_memory: bool
    cuda: str


def find_machine(spec: BuildSpec, kit: Path, verbose: bool) -> Machine:
    trt = _import_tensorrt(spec)
    version = RTX_API if spec.rtx else parse_version(trt.__version__)
    require_support(spec, version)
    gpu, no_gpu = _find_gpu(spec)
    log = Log(trt, version, verbose)
    for library in spec.plugins + [str(kit / name) for name in spec.kit_plugins]:
        _load_plugin(library, trt, version)
    with log.listening():
        trt.init_libnvinfer_plugins(log.logger, "")
    return Machine(trt, version, log, gpu, no_gpu)


def describe(gpu: Optional[Gpu]) -> Optional[Device]:
    if gpu is None:
        return None
    return Device(gpu.name, gpu.compute_capability, gpu.memory()[1], gpu.shared_memory, gpu.cuda)


def _import_tensorrt(spec: BuildSpec) -> Any:
    module = "tensorrt_rtx" if spec.rtx else "tensorrt"
    try:
        trt = importlib.import_module(module)
    except (ImportError, OSError) as error:
        package = "pip install tensorrt-rtx" if spec.rtx else "on a Jetson, apt install python3-libnvinfer"
        raise Failure(
            f"{sys.executable} cannot import {module}: {error}",
            f"Install it ({package}), or set the target's 'python' to an interpreter that has it.",
        ) from error
    wanted = parse_version(spec.tensorrt or "")
    if parse_version(trt.__version__)[: len(wanted)] != wanted:
        found = ".".join(trt.__version__.split(".")[:3])
        raise Failure(
            f"The target names TensorRT {spec.tensorrt}, but {sys.executable} has {trt.__version__}. "
            "The graph was prepared for the one, and an engine loads only in the version that built it.",
            f'Set tensorrt: "{found}" on the target, or build where {spec.tensorrt} is installed.',
        )
    return trt


def _find_gpu(spec: BuildSpec) -> Tuple[Optional[Gpu], str]:
    try:
        gpu = Gpu()
    except CudaError as error:
        if spec.rtx:
            return None, str(error)
        raise Failure(
            f"TensorRT builds on the GPU, and none can be used here: {error}.",
            "Check the driver and that this user may use it (on a Jetson, the group 'video'), "
            "or give the target an 'ssh' host that has the GPU.",
        ) from error
    # RTX builds for the GPU that the target names, whichever is present.
    capabilities = {spec.compute_capability or gpu.compute_capability, gpu.compute_capability}
    if not spec.rtx and len(capabilities) > 1 and capabilities != _THOR:
        raise Failure(
            f"The target's GPU has compute capability {spec.compute_capability}, but this is "
            f"{gpu.name} ({gpu.compute_capability}). Its engine would not load on the target.",
            "Build on the board that the target names, or correct the target's 'board'.",
        )
    return gpu, ""


def _load_plugin(library: str, trt: Any, version: Version) -> None:
    try:
        handle = ctypes.CDLL(library, mode=ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise Failure(
            f"The plugin library '{library}' cannot be loaded: {error}",
            "Build it for this machine and this TensorRT, and give its path on this machine in 'plugins'.",
        ) from error
    # Older libraries register their plugins as they load; newer ones wait to be asked.
    if version >= (8, 6) and (hasattr(handle, "getCreators") or hasattr(handle, "getPluginCreators")):
        registry = trt.get_plugin_registry()
        registry.load_library(library)
