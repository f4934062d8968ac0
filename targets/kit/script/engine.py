"""This module builds the engine."""

import hashlib
import time
from pathlib import Path
from typing import Any, Dict, List, Optional, Tuple

from . import files, workspace
from .calibration import CacheReader
from .causes import TRYING, first_cause
from .configure import configure, set_workspace
from .constraints import relax
from .failure import Failure
from .layers import logged_layers, off_dla
from .machine import Machine, describe
from .own_nms import fp32_selector
from .spec import BuildSpec
from .timings import TimingCache

_DTYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}


def build_engine(machine: Machine, spec: BuildSpec, kit: Path, out: Path, identity: str) -> str:
    """Writes the engine and its record, and returns its hash. Updates the timing cache even on failure."""
    trt, version, started = machine.trt, machine.version, time.monotonic()
    builder = trt.Builder(machine.log.logger)
    network, parser = _parse(machine, builder, spec, kit / files.MODEL)
    config = configure(machine, builder, network, spec)
    cache = timing_cache = None
    if version < (11,) and spec.int8 == "cache":
        cache = CacheReader(machine, kit / files.CALIBRATION, network)
        config.int8_calibrator = cache.calibrator
    # RTX times nothing while it builds, and 7 cannot save what it timed.
    if version >= (8,) and not spec.rtx:
        timing_cache = TimingCache(machine, config, out / files.TIMING_CACHE)
    try:
        plan, tried, warnings = _build_until_it_fits(machine, builder, network, config, spec, cache)
    finally:
        if timing_cache:
            timing_cache.save()
    digest = hashlib.sha256(plan).hexdigest()
    record = {
        "format": 1,
        "identity": identity,
        "sha256": digest,
        "tensorrt": trt.__version__,
        "device": describe(machine.gpu),
        "inputs": [_tensor(network.get_input(index)) for index in range(network.num_inputs)],
        "outputs": [_tensor(network.get_output(index)) for index in range(network.num_outputs)],
        "off_dla": off_dla(machine, network, config) if spec.dla is not None else [],
        "warnings": warnings,
        "measured": {
            "seconds": round(time.monotonic() - started, 3),
            "bytes": memoryview(plan).nbytes,
            "workspaces": tried,
            "workspace_needed": workspace.needed(machine.log.notes),
            "timing_cache_used": bool(timing_cache and timing_cache.reused),
            "layers": logged_layers(machine.log.notes),
        },
    }
    files.write_whole(out / files.ENGINE, plan)
    files.write_json(out / files.ENGINE_RECORD, record)
    del parser  # it owns the weights, so it had to outlive the build
    return digest


def _parse(machine: Machine, builder: Any, spec: BuildSpec, model: Path) -> Tuple[Any, Any]:
    trt, version = machine.trt, machine.version
    flags = 0
    if version < (10,):
        flags = 1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)
    elif version < (11,) and spec.typed:
        flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = builder.create_network(flags)
    parser = trt.OnnxParser(network, machine.log.logger)
    if (8, 6) <= version < (10,) and (spec.version_compatible or spec.hardware_compatibility):
        # The plugin needs cuDNN, which is not portable.
        parser.set_flag(trt.OnnxParserFlag.NATIVE_INSTANCENORM)
    if version >= (11, 4) and spec.dla is not None:
        parser.set_flag(trt.OnnxParserFlag.ADJUST_FOR_DLA)
    with machine.log.listening():
        # Only with the file's path does the parser find weights that lie beside it.
        parsed = parser.parse_from_file(str(model)) if version >= (8,) else parser.parse(model.read_bytes())
    if not parsed or not network.num_outputs:
        errors = [str(parser.get_error(index)) for index in range(parser.num_errors)]
        for error in errors:
            machine.log.hear("E", error)
        reason = first_cause(errors or machine.log.errors) or "it has no outputs"
        raise Failure(f"TensorRT cannot parse the graph: {reason}")
    return network, parser


def _build_until_it_fits(
    machine: Machine, builder: Any, network: Any, config: Any, spec: BuildSpec, cache: Optional[CacheReader]
) -> Tuple[Any, List[int], List[str]]:
    """The engine's bytes, every workspace that was tried on the way to them, and what had to be given up."""
    log = machine.log
    first, most = workspace.room(machine.gpu, spec.workspace, spec.workspace_max)
    tried = [first]
    if (8, 5) <= machine.version < (8, 6):
        selector = fp32_selector(machine, network, spec)
        if selector:
            config.algorithm_selector = selector
    warnings: List[str] = []
    unmet = ""  # a build with no constraints can fail on layers that were sound with them
    while True:
        print(TRYING + workspace.in_mib(tried[-1]), flush=True)
        set_workspace(machine, config, tried[-1])
        log.clear()
        with log.listening():
            plan = _serialized(machine, builder, network, config)
        if cache:
            cache.require_accepted(built=plan is not None)
        if plan is not None:
            return plan, tried, warnings
        larger = workspace.enlarged(tried[-1], most, log.errors, log.notes, spec.rtx)
        reason = first_cause(log.errors) or "it gave no reason"
        if larger:
            tried.append(larger)
        elif relax(machine, config):
            unmet = reason
            warnings.append(f"TensorRT could not keep every chosen layer in its higher precision: {reason}")
        else:
            raise Failure(f"TensorRT could not build the engine: {unmet or reason}")


def _serialized(machine: Machine, builder: Any, network: Any, config: Any) -> Any:
    if machine.version >= (8,):
        return builder.build_serialized_network(network, config)
    engine = builder.build_engine(network, config)
    return None if engine is None else engine.serialize()


def _tensor(tensor: Any) -> Dict[str, Any]:
    kind = str(tensor.dtype).rpartition(".")[2]
    return {"name": tensor.name, "dtype": _DTYPES.get(kind, kind.lower()), "shape": list(tensor.shape)}
