"""TensorRT's calibration cache is a header, then a line a tensor with its INT8 scale's float32 bits."""

import math
import re
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from converters.errors import EngineryError
from converters.graph.names import name_of
from converters.graph.shapes import infer_shapes
from converters.precision.formats.int8 import INT8
from converters.precision.formats.scales import scale_of
from converters.precision.quantization.placement import Placement, place_plan
from converters.precision.record import Plan
from converters.precision.structure import FLAT_BELOW, activations, after_swish, layers
from converters.text import decode_text

# trtexec and DeepStream read a cache through this calibrator, whatever chose the ranges.
_ALGORITHM = "EntropyCalibration2"
# NVDLA has no TensorRT of its own; its converter skips the header.
_NVDLA_VERSION = (7, 0, 0)
_LARGEST_FILE = 64 << 20
_FIX = "calibration.cache names a cache that TensorRT or Enginery wrote, unedited."


def header(version: tuple[int, ...]) -> str:
    major, minor, patch = (*(version or _NVDLA_VERSION), 0, 0)[:3]
    number = major * 10000 + minor * 100 + patch if major >= 10 else major * 1000 + minor * 100 + patch
    return f"TRT-{number}-{_ALGORITHM}"


def cache_text(model: ir.Model, plan: Plan, version: tuple[int, ...]) -> str:
    """A tensor that the cache leaves out stays in float. NVDLA has no float, so its cache has them all."""
    graph = infer_shapes(model).graph
    if plan.form == "nvdla":
        return write_cache(_known(activations(graph).values(), plan), version)
    placement = place_plan(graph, plan)
    ranges = _known(placement.scaled, plan)
    spare = _before_float_swishes(graph, placement, plan.ranges)
    return write_cache(ranges | {name: spare[name] for name in spare if name not in ranges}, version)


def _known(values: Iterable[ir.Value], plan: Plan) -> dict[str, float]:
    return {name: plan.ranges[name] for name in map(name_of, values) if name in plan.ranges}


def _before_float_swishes(
    graph: ir.Graph, placement: Placement, known: Mapping[str, float]
) -> dict[str, float]:
    """Ranges for the tensors between a float convolution and a SiLU that TensorRT 8.5 fuses into it.

    Without one, it finds no FP16 kernel for the pair if that is depthwise or 7×7. The kernel rounds nothing,
    so where no range is known, one will do that holds all that the SiLU passes on.
    """
    quantized, found = set(placement.quantized), {}
    for layer in layers(graph):
        may_fuse = layer.groups == 1 or layer.is_depthwise
        if layer.name not in quantized and may_fuse and (result := after_swish(layer)):
            safe = max(known.get(name_of(result), 0), FLAT_BELOW["Swish"])
            found[name_of(layer.output)] = known.get(name_of(layer.output), safe)
    return found


def write_cache(ranges: Mapping[str, float], version: tuple[int, ...]) -> str:
    lines = [header(version)]
    for name, limit in ranges.items():
        if "\n" in name or "\r" in name:
            raise EngineryError(
                f"The tensor {name!r} has a line break in its name, which a cache cannot hold.",
                "Rename it, or set `int8: qdq` on this target.",
            )
        lines.append(f"{name}: {struct.pack('>f', scale_of(limit, INT8)).hex()}")
    return "\n".join(lines) + "\n"


def read_cache(path: Path) -> dict[str, float]:
    """The range of each tensor."""
    if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
        raise EngineryError(f"The calibration cache '{path}' is not a file of at most 64 MiB.", _FIX)
    lines = re.split(r"\r\n?|\n", decode_text(path.read_bytes(), path).rstrip("\0"))
    if not re.fullmatch(r"TRT-\d+-\w+", lines[0].strip()):
        raise EngineryError(
            f"{path}, line 1: {lines[0][:60]!r} is not a header such as {header((8, 5, 3))}.", _FIX
        )
    ranges = {}
    for number, line in enumerate(lines[1:], start=2):
        if not line.strip():
            continue
        name, _, digits = line.rpartition(":")
        if not name or not re.fullmatch(r"[0-9a-fA-F]{1,8}", digits.strip()):
            raise EngineryError(f"{path}, line {number}: {line[:200]!r} is not `tensor: hex digits`.", _FIX)
        (scale,) = struct.unpack(">f", bytes.fromhex(digits.strip().zfill(8)))
        if not math.isfinite(scale) or not 0 <= scale * INT8.largest <= float(np.finfo(np.float32).max):
            raise EngineryError(f"{path}, line {number}: the scale of '{name}' is {scale}.", _FIX)
        # TensorRT drops leading zeros, but a last line without all of its digits is a file cut short.
        if scale and len(digits.strip()) < 8 and not any(map(str.strip, lines[number:])):
            raise EngineryError(f"{path}, line {number}: the scale of '{name}' is cut short.", _FIX)
        ranges[name] = scale * INT8.largest
    if not ranges:
        raise EngineryError(f"The calibration cache '{path}' has no scales.", _FIX)
    return ranges
