"""This module turns a kit's settings into TensorRT's builder config, in each release's own terms."""

from typing import Any

from .constraints import constrain
from .failure import Failure
from .machine import Machine
from .spec import BuildSpec, prunes_tactics


def configure(machine: Machine, builder: Any, network: Any, spec: BuildSpec) -> Any:
    config = builder.create_builder_config()
    _set_shapes(machine, builder, config, spec)
    _set_precision(machine, network, config, spec)
    _set_tuning(machine, config, spec)
    if spec.dla is not None:
        _set_dla(machine, builder, config, spec)
    if spec.rtx and spec.compute_capability:
        _set_rtx_gpu(machine.trt, config, spec.compute_capability)
    return config


def set_workspace(machine: Machine, config: Any, size: int) -> None:
    if machine.version >= (8, 4):
        config.set_memory_pool_limit(machine.trt.MemoryPoolType.WORKSPACE, size)
    else:
        config.max_workspace_size = size


def _set_shapes(machine: Machine, builder: Any, config: Any, spec: BuildSpec) -> None:
    if not spec.profiles:
        return
    profile = builder.create_optimization_profile()
    for shapes in spec.profiles:
        profile.set_shape(shapes.name, shapes.min, shapes.opt, shapes.max)
    config.add_optimization_profile(profile)
    if (7, 1) <= machine.version < (11,) and spec.int8 == "cache":
        calibration = builder.create_optimization_profile()
        for shapes in spec.profiles:
            calibration.set_shape(shapes.name, shapes.opt, shapes.opt, shapes.opt)
        config.set_calibration_profile(calibration)


def _set_precision(machine: Machine, network: Any, config: Any, spec: BuildSpec) -> None:
    trt, version = machine.trt, machine.version
    if version >= (7, 1) and not spec.tf32:
        config.clear_flag(trt.BuilderFlag.TF32)
    if version < (11,) and not spec.typed:
        if spec.precision != "fp32":
            config.set_flag(trt.BuilderFlag.FP16)
        if spec.precision == "int8" or spec.int8:
            config.set_flag(trt.BuilderFlag.INT8)
        if spec.constraints:
            constrain(machine, network, config, spec)


def _set_tuning(machine: Machine, config: Any, spec: BuildSpec) -> None:
    trt, version = machine.trt, machine.version
    if version >= (7, 2) and spec.tactic_sources is not None:
        sources = {int(getattr(trt.TacticSource, name.upper())) for name in spec.tactic_sources}
        config.set_tactic_sources(sum(1 << source for source in sources))
    if version >= (8, 2):
        # Without it, the engine cannot tell the check what precision each layer got.
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if (8, 5) <= version < (8, 6) and prunes_tactics(spec):
        config.set_flag(trt.BuilderFlag.ENABLE_TACTIC_HEURISTIC)
    if version >= (8, 6):
        if spec.optimization_level is not None:
            config.builder_optimization_level = spec.optimization_level
        if spec.version_compatible:
            config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
        if spec.hardware_compatibility == "ampere_plus":
            config.hardware_compatibility_level = trt.HardwareCompatibilityLevel.AMPERE_PLUS
    if version >= (10, 9) and spec.hardware_compatibility == "same_compute_capability":
        config.hardware_compatibility_level = trt.HardwareCompatibilityLevel.SAME_COMPUTE_CAPABILITY


def _set_dla(machine: Machine, builder: Any, config: Any, spec: BuildSpec) -> None:
    trt, version = machine.trt, machine.version
    if version >= (8,) and spec.dla >= builder.num_DLA_cores:
        raise Failure(
            f"The target asks for DLA core {spec.dla}, but this device has {builder.num_DLA_cores} of them.",
            "Correct 'dla', or remove it to build for the GPU.",
        )
    config.default_device_type = trt.DeviceType.DLA
    config.DLA_core = spec.dla
    if spec.gpu_fallback:
        config.set_flag(trt.BuilderFlag.GPU_FALLBACK)


def _set_rtx_gpu(trt: Any, config: Any, compute_capability: str) -> None:
    known = {name: value for name, value in trt.ComputeCapability.__members__.items() if name[:2] == "SM"}
    name = "SM" + compute_capability.replace(".", "")
    if name not in known:
        raise Failure(
            f"TensorRT-RTX builds for {', '.join(known)}, not for compute capability {compute_capability}.",
            "Give this target a classic TensorRT version.",
        )
    config.num_compute_capabilities = 1
    config.set_compute_capability(known[name], 0)
