"""The part of gpu_predictor.py that calls TensorRT itself. It runs in the folder of an FP16 build.

    python3 gpu_peers.py entropy|minmax PHOTOS ENGINE TIMINGS    # INT8 by TensorRT's own calibrator
    python3 gpu_peers.py time PHOTOS ENGINE...                   # latencies, in rounds taken in turn

A peer gets the FP16 kit's graph and settings, and so the same decoding in FP32 as our own INT8.
"""

# ruff: noqa: E402 (it finds the folder's own packages by path)

import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

sys.path[:1] = [".", "kit"]

from builder.configure import configure
from builder.machine import find_machine
from builder.predictor.engine import EngineRunner
from builder.spec import read_build_spec
from builder.timings import TimingCache
from predictor.folder import BuildFolder

KIT, ROUNDS = Path("kit"), 3
SPEC, FEED = read_build_spec(KIT), BuildFolder(".").feed()
MACHINE = find_machine(SPEC, KIT, verbose=False)
trt, gpu = MACHINE.trt, MACHINE.gpu


def batches(photos: Path):
    files = sorted(photos.iterdir())
    for start in range(0, len(files) - FEED.batch + 1, FEED.batch):
        batch = np.zeros((FEED.batch, *FEED.shape), np.float32)
        for sample, file in zip(batch, files[start:], strict=False):
            FEED.preprocessing.fill(sample, Image.open(file).convert("RGB"))
        yield batch


def build(kind: str, photos: Path, engine: Path, timings: Path) -> None:
    left, address = batches(photos), gpu.allocate(next(batches(photos)).nbytes)

    class Calibrator(trt.IInt8MinMaxCalibrator if kind == "minmax" else trt.IInt8EntropyCalibrator2):
        def get_batch_size(self):
            return 1

        def get_batch(self, names):
            if (batch := next(left, None)) is None:
                return None
            gpu.upload(address, batch)
            return [address]

        def read_calibration_cache(self):
            return None

        def write_calibration_cache(self, cache):
            engine.with_suffix(".cache").write_bytes(bytes(cache))

    builder = trt.Builder(MACHINE.log.logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH))
    parser = trt.OnnxParser(network, MACHINE.log.logger)
    assert parser.parse_from_file(str(KIT / "model.onnx"))
    config = configure(MACHINE, builder, network, SPEC._replace(precision="int8", int8="cache"))
    config.int8_calibrator = calibrator = Calibrator()  # noqa: F841 (the config does not keep it alive)
    known = TimingCache(MACHINE, config, timings)
    engine.write_bytes(builder.build_serialized_network(network, config))
    known.save()


def time_in_turn(photos: Path, engines: list) -> None:
    runtime, feeds = trt.Runtime(MACHINE.log.logger), {FEED.name: next(batches(photos))}
    loaded = {file: runtime.deserialize_cuda_engine(file.read_bytes()) for file in engines}
    runners = {file: EngineRunner(trt, MACHINE.version, gpu, engine) for file, engine in loaded.items()}
    times = {file: [] for file in engines}
    for _ in range(ROUNDS):
        for file, runner in runners.items():
            times[file] += runner.latencies(feeds)
    for file, engine in loaded.items():
        inspector = engine.create_engine_inspector()
        inspector.execution_context = runners[file].context
        layers = json.loads(inspector.get_engine_information(trt.LayerInformationFormat.JSON))
        found = {"ms": float(np.median(times[file])), "ms_by_layer": profile(runners[file], feeds), **layers}
        file.with_suffix(".time").write_text(json.dumps(found))
    del inspector, runner, runners  # or TensorRT complains that their engines went first


def profile(runner: EngineRunner, feeds: dict) -> dict:
    times = defaultdict(list)

    class Profiler(trt.IProfiler):
        def report_layer_time(self, name, milliseconds):
            times[name].append(milliseconds)

    runner.context.profiler = profiler = Profiler()  # noqa: F841 (the context does not keep it alive)
    runner.latencies(feeds)
    return {name: float(np.median(each)) for name, each in times.items()}


if __name__ == "__main__":
    gpu.open()
    step, photos, *files = sys.argv[1:]
    if step == "time":
        time_in_turn(Path(photos), list(map(Path, files)))
    else:
        build(step, Path(photos), *map(Path, files))
