"""This module hands TensorRT the calibration cache, and notices if it is not used."""

import re
from pathlib import Path
from typing import Any

from .failure import Failure
from .machine import Machine
from .spec import Version

_FIX = "Make the kit again from the config; if it fails again, set int8: qdq on the target."


def header_number(version: Version) -> int:
    major, minor, patch = (*version, 0, 0)[:3]
    return major * (10000 if major >= 10 else 1000) + minor * 100 + patch


class CacheReader:
    """The reader's calibrator has no data to give, so TensorRT can never calibrate on made-up values."""

    def __init__(self, machine: Machine, cache: Path, network: Any) -> None:
        header, _, scales = cache.read_bytes().partition(b"\n")
        match = re.fullmatch(r"TRT-\d+-(\w+)", header.decode(errors="replace").strip())
        if not match:
            raise Failure("calibration.cache doesn't start with a TensorRT header.", _FIX)
        _require_same_graph(scales, network)
        # A target may name its version only in part, and the header must hold all of it.
        self._cache = f"TRT-{header_number(machine.version)}-{match.group(1)}\n".encode() + scales
        self._read = self._wanted_data = False
        self.calibrator = self._calibrator(machine.trt, match.group(1))

    def require_accepted(self, built: bool) -> None:
        if self._wanted_data:
            raise Failure("TensorRT rejected calibration.cache and asked for data to calibrate on.", _FIX)
        if built and not self._read:
            raise Failure("TensorRT built the engine without reading calibration.cache.", _FIX)

    def _calibrator(self, trt: Any, algorithm: str) -> Any:
        bases = {
            "EntropyCalibration": trt.IInt8EntropyCalibrator,
            "EntropyCalibration2": trt.IInt8EntropyCalibrator2,
            "MinMaxCalibration": trt.IInt8MinMaxCalibrator,
        }
        if algorithm not in bases:
            raise Failure(f"calibration.cache is for the calibrator '{algorithm}', which is unknown.", _FIX)
        reader = self

        class Calibrator(bases[algorithm]):  # type: ignore[valid-type, misc]
            def get_batch_size(self) -> int:
                return 1

            def get_batch(self, *names: Any) -> None:
                reader._wanted_data = True

            def read_calibration_cache(self, *length: Any) -> bytes:
                reader._read = True
                return reader._cache

            def write_calibration_cache(self, cache: Any) -> None:
                """What TensorRT offers here is our own cache again."""

        return Calibrator()


def _require_same_graph(scales: bytes, network: Any) -> None:
    """TensorRT takes another graph's cache without complaint, and builds a float engine from it."""
    named = {line.rpartition(":")[0] for line in scales.decode(errors="replace").splitlines()}
    layers = (network.get_layer(index) for index in range(network.num_layers))
    tensors = {layer.get_output(index).name for layer in layers for index in range(layer.num_outputs)}
    if not named & tensors:
        raise Failure("calibration.cache names no tensor that this graph computes.", _FIX)
