"""Builds a bundle's parser with its own Makefile, and runs it on one picture's outputs."""

import ctypes
import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

from tests.targets.bundles.nvinfer_rules import read

HERE = Path(__file__).parent / "parser"
UINT, FLOAT = ctypes.c_uint, ctypes.c_float
REPORT = ctypes.CFUNCTYPE(None, UINT, *[FLOAT] * 5, ctypes.POINTER(FLOAT), UINT, UINT, UINT)


class Shown(NamedTuple):
    id: int
    score: float
    box: tuple
    pixels: np.ndarray
    """What the on-screen display would fill, over the whole input."""


def compile_parser(bundle, folder):
    """Against NVIDIA's headers, if ENGINERY_DEEPSTREAM_INCLUDE lists their folders, or else a FAKE."""
    if not (shutil.which("g++") and shutil.which("make")):
        pytest.skip("needs g++ and make")
    headers = os.environ.get("ENGINERY_DEEPSTREAM_INCLUDE", str(HERE / "fake")).split(":")
    flags = [f"-isystem{path}" for path in headers]
    make = ["make", "-C", bundle / "parser", f"CPPFLAGS=-Werror {' '.join(flags)}"]
    subprocess.run(make, check=True)
    caller = ["g++", "-shared", "-fPIC", *flags, HERE / "nvinfer.cpp", "-o", folder / "nvinfer.so", "-ldl"]
    subprocess.run(caller, check=True)
    return ctypes.CDLL(str(folder / "nvinfer.so"))


def parse(nvinfer, bundle, outputs):
    """The objects, or None if the parser fails. All settings come from the bundle's config."""
    groups = read(bundle / "config_infer.txt")
    config, found = groups["property"], []
    _, height, width = map(int, config["infer-dims"].split(";"))

    def report(number, score, left, top, across, down, mask, columns, rows, size):
        cells = Image.fromarray(np.ctypeslib.as_array(mask, (size // 4,)).reshape(rows, columns).copy())
        scale = (columns / across, 0, -left * columns / across, 0, rows / down, -top * rows / down)
        values = cells.transform((width, height), Image.Transform.AFFINE, scale, Image.Resampling.BILINEAR)
        pixels = np.asarray(values) > float(config["segmentation-threshold"])
        found.append(Shown(number, score, (left, top, left + across, top + down), pixels))

    held = [(name.encode(), np.ascontiguousarray(array)) for name, array in outputs.items()]
    for name, array in held:
        sizes = (UINT * array.ndim)(*array.shape)
        nvinfer.add_layer(
            name, int(array.dtype == np.int32), array.ndim, sizes, ctypes.c_void_p(array.ctypes.data)
        )
    library, function = str(bundle / config["custom-lib-path"]), config["parse-bbox-instance-mask-func-name"]
    threshold = FLOAT(float(groups.get("class-attrs-all", {}).get("pre-cluster-threshold", 0.2)))
    nvinfer.parse.restype = ctypes.c_bool
    classes = int(config["num-detected-classes"])
    parsed = nvinfer.parse(
        library.encode(), function.encode(), width, height, classes, threshold, REPORT(report)
    )
    return found if parsed else None
