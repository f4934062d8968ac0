"""The check loads the engine on the device, compares it with the graph, and measures it."""

from pathlib import Path
from typing import Any, Dict, List

from converters.predictor.cuda import CudaError, EngineError, Gpu

from . import files
from .failure import Failure
from .layers import engine_layers
from .machine import Machine, describe
from .spec import BuildSpec, CheckSpec, read_check_spec

_RTX_GPUS = ("8.0", "8.6", "8.9", "12.0", "12.1")
_OLD_DRIVER = "CUDA driver version is insufficient"


def check_engine(
    machine: Machine, spec: BuildSpec, kit: Path, out: Path, identity: str, digest: str
) -> Dict[str, Any]:
    """Writes the check's record, and returns it."""
    built = files.read_json(out / files.ENGINE_RECORD) if (out / files.ENGINE_RECORD).exists() else {}
    record = {
        "format": 1,
        "identity": identity,
        "engine": digest,
        "precision": spec.precision,
        "tensorrt": machine.trt.__version__,
        "device": describe(machine.gpu),
        "off_dla": built.get("off_dla", []),
        "layers": built.get("measured", {}).get("layers", []),
    }
    reason = _cannot_run(machine, spec)
    if reason or machine.gpu is None:
        record.update(status="not_run", detail=reason)
    else:
        try:
            with machine.log.listening():
                record.update(_run(machine, machine.gpu, spec, kit, out / files.ENGINE))
        # The last is how the bindings refuse to make a runtime.
        except (Failure, EngineError, CudaError, TypeError) as error:
            if any(_OLD_DRIVER in line for line in machine.log.errors):
                reason = f"the driver (CUDA {machine.gpu.cuda}) is too old to run it"
                record.update(status="not_run", detail=reason)
            else:
                logged = machine.log.errors[-1:] if isinstance(error, EngineError) else []
                record.update(status="failed", detail=": ".join([str(error), *logged]))
    files.write_json(out / files.CHECK_RECORD, record)
    return record


def _cannot_run(machine: Machine, spec: BuildSpec) -> str:
    gpu = machine.gpu
    if gpu is None:
        return f"no GPU to run the engine on: {machine.no_gpu}"
    built_for = (spec.compute_capability,) if spec.compute_capability else _RTX_GPUS
    if spec.rtx and gpu.compute_capability not in built_for:
        here = f"{gpu.name} ({gpu.compute_capability})"
        return f"the engine is for compute capability {', '.join(built_for)}, and the GPU here is {here}"
    return ""


def _run(machine: Machine, gpu: Gpu, spec: BuildSpec, kit: Path, plan: Path) -> Dict[str, Any]:
    # These need numpy, whose import would be a third of a build that has no GPU to check on.
    import numpy as np

    from converters.predictor.agreement import compare_engine
    from converters.predictor.comparison import Verdict
    from converters.predictor.engine import EngineRunner

    def load(arrays: Dict[str, str]) -> Dict[str, Any]:
        return {name: np.load(str(kit / path), allow_pickle=False) for name, path in arrays.items()}

    wanted = read_check_spec(kit)
    free = gpu.memory()[0]
    runtime = machine.trt.Runtime(machine.log.logger)
    engine = _deserialize(machine, runtime, spec, plan)
    runner = EngineRunner(machine.trt, machine.version, gpu, engine)
    pairs = [(load(run.outputs), runner.run(load(run.inputs))) for run in wanted.runs]
    activations = engine.device_memory_size_v2 if machine.version >= (10, 1) else engine.device_memory_size
    memory = {"activations": int(activations), "total": max(free - gpu.memory()[0], 0)}
    if wanted.uncompared:
        verdict = Verdict("not_run", f"the engine ran, but {wanted.uncompared}", {})
    else:
        verdict = compare_engine(pairs, wanted.limits, wanted.score_threshold, wanted.rows)
    # The largest recorded inputs, cut down to the shapes that the engine is tuned for.
    inputs = (load(run.inputs) for run in wanted.runs)
    largest = max(inputs, key=lambda feeds: sum(array.size for array in feeds.values()))
    tuned = {name: array[tuple(map(slice, wanted.timed_shapes[name]))] for name, array in largest.items()}
    result = dict(verdict._asdict(), memory=memory, **_speed(runner, tuned, wanted))
    layers = engine_layers(machine, engine, runner.context)
    return dict(result, layers=layers) if layers else result


def _deserialize(machine: Machine, runtime: Any, spec: BuildSpec, plan: Path) -> Any:
    if machine.version >= (8,) and spec.dla is not None:
        runtime.DLA_core = spec.dla
    if machine.version >= (8, 6) and spec.version_compatible:
        runtime.engine_host_code_allowed = True  # such an engine carries its own runtime
    machine.log.clear()
    engine = runtime.deserialize_cuda_engine(plan.read_bytes())
    if engine is None:
        raise Failure(": ".join(["TensorRT cannot load the engine", *machine.log.errors[:1]]))
    return engine


def _speed(runner: Any, feeds: Dict[str, Any], wanted: CheckSpec) -> Dict[str, Any]:
    times: List[float] = sorted(runner.latencies(feeds))
    latency = {"median": round(times[len(times) // 2], 4), "p99": round(times[int(0.99 * len(times))], 4)}
    throughput = wanted.batch * runner.runs_per_second(max(len(times) // 2, 10))
    return {"batch": wanted.batch, "latency_ms": latency, "throughput": round(throughput, 1)}
