"""The half of int8_tensorrt.py that runs in TensorRT's interpreter: it needs only `tensorrt` and numpy."""

# ruff: noqa: E402, UP045 (it finds the project by path, and that interpreter may be old)

import json
import sys
from pathlib import Path
from typing import Any, Optional

import numpy as np
import tensorrt as trt

sys.path[0] = str(Path(__file__).resolve().parent.parent)

from converters.predictor.cuda import Gpu
from converters.predictor.engine import EngineRunner
from targets.kit.script.calibration import header_number
from targets.kit.script.spec import parse_version

BATCH = 16
SHAPE = (BATCH, 3, 224, 224)
VERSION = parse_version(trt.__version__)
LOGGER = trt.Logger(trt.Logger.ERROR)
ROUNDS = 3


def calibrator(kind: str, folder: Path, gpu: Gpu) -> Any:
    """TensorRT's own on the calibration images, or one that only hands over our cache."""
    images = np.load(folder.parent / "calibration.npy", mmap_mode="r")
    starts = iter(range(0, len(images) - BATCH + 1, BATCH))
    address = gpu.allocate(images[:BATCH].nbytes)
    cache = None
    if (folder / kind / "scales").exists():
        header = f"TRT-{header_number(VERSION)}-EntropyCalibration2\n"
        cache = header.encode() + (folder / kind / "scales").read_bytes()

    class Calibrator(trt.IInt8MinMaxCalibrator if kind == "minmax" else trt.IInt8EntropyCalibrator2):
        def get_batch_size(self) -> int:
            return 1

        def get_batch(self, names: Any) -> Optional[list]:
            start = next(starts, None)
            if start is None or cache:
                return None
            gpu.upload(address, np.array(images[start : start + BATCH]))
            return [address]

        def read_calibration_cache(self) -> Optional[bytes]:
            return cache

        def write_calibration_cache(self, written: Any) -> None:
            (folder / f"{kind}.cache").write_bytes(bytes(written))

    return Calibrator()


def build(folder: Path, kind: str, gpu: Gpu) -> None:
    builder = trt.Builder(LOGGER)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH))
    parser = trt.OnnxParser(network, LOGGER)
    graph = folder / kind / "model.onnx" if (folder / kind).is_dir() else folder / "clean.onnx"
    assert parser.parse_from_file(str(graph)), parser.get_error(0)
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    profile.set_shape("image", SHAPE, SHAPE, SHAPE)
    config.add_optimization_profile(profile)
    config.set_flag(trt.BuilderFlag.FP16)
    config.set_flag(trt.BuilderFlag.INT8)
    config.set_tactic_sources(1 << int(trt.TacticSource.EDGE_MASK_CONVOLUTIONS))
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    explicit = kind == "qdq"
    if not explicit:
        config.set_calibration_profile(profile)
        config.int8_calibrator = keep_alive = calibrator(kind, folder, gpu)  # noqa: F841
    timings = folder / ("qdq.timings" if explicit else "implicit.timings")
    timing_cache = config.create_timing_cache(timings.read_bytes() if timings.exists() else b"")
    config.set_timing_cache(timing_cache, False)
    engine = builder.build_serialized_network(network, config)
    assert engine is not None, f"TensorRT could not build {graph}"
    (folder / f"{kind}.engine").write_bytes(engine)
    if kind in ("minmax", "qdq"):
        timings.write_bytes(timing_cache.serialize())


def run(folder: Path, kinds: list, gpu: Gpu) -> None:
    """Saves each engine's logits and layers, and prints the median latencies of rounds taken in turn."""
    images = np.load(folder.parent / "validation.npy")
    filled = np.concatenate([images, images[: -len(images) % BATCH]]).reshape(-1, *SHAPE)
    runtime, runners = trt.Runtime(LOGGER), {}
    for kind in kinds:
        engine = runtime.deserialize_cuda_engine((folder / f"{kind}.engine").read_bytes())
        layers = engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON)
        (folder / f"{kind}.layers.json").write_text(layers)
        runners[kind] = runner = EngineRunner(trt, VERSION, gpu, engine)
        logits = np.concatenate([runner.run({"image": batch})["logits"] for batch in filled])
        np.save(folder / f"{kind}.npy", logits[: len(images)])
    times: dict = {kind: [] for kind in kinds}
    for _ in range(ROUNDS):
        for kind, runner in runners.items():
            times[kind] += runner.latencies({"image": filled[0]})
    print(json.dumps({kind: float(np.median(taken)) for kind, taken in times.items()}), flush=True)


if __name__ == "__main__":
    device = Gpu()
    device.open()
    if sys.argv[1] == "build":
        build(Path(sys.argv[2]), sys.argv[3], device)
    else:
        run(Path(sys.argv[2]), sys.argv[3:], device)
