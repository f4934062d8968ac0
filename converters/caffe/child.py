"""This module runs pycaffe or caffe2onnx in the `source.python` environment. It keeps to Python 3.6."""

import importlib
import os
import sys
from pathlib import Path
from typing import Any, Dict, List, Optional, Tuple

from converters.errors import EngineryError

Place = Tuple[str, str]
"""A layer, and a blob as that layer leaves it."""


def run_caffe(weights: Optional[Path], runs: Dict[Path, Any], wanted: List[Place]) -> List[Dict[Place, Any]]:
    """`runs` has the feeds of each prototxt, whose inputs have their shapes."""
    os.environ.setdefault("GLOG_minloglevel", "2")
    caffe = _imported("caffe", "Name the interpreter of a pycaffe, or remove source.python.")
    results = []
    for prototxt, feeds in runs.items():
        net = caffe.Net(str(prototxt), caffe.TEST)
        if weights:
            net.copy_from(str(weights))
        for name, feed in zip(net.inputs, feeds):
            net.blobs[name].data[...] = feed
        blobs = {}
        # One layer at a time, since a later one may overwrite a blob in place.
        for index, layer in enumerate(net._layer_names):
            net._forward(index, index)
            for name, blob in wanted:
                if name == layer and blob in net.blobs:
                    blobs[name, blob] = net.blobs[blob].data.copy()
        results.append(blobs)
    return results


def run_caffe2onnx(prototxt: Path, weights: Path, out: Path) -> None:
    fix = "It needs its own environment, with protobuf below 3.21: name that in source.python."
    files = _imported("caffe2onnx.src.load_save_model", fix)
    converter = _imported("caffe2onnx.src.caffe2onnx", fix)
    try:
        network = files.loadcaffemodel(str(prototxt), str(weights))
        model = converter.Caffe2Onnx(*network, out.name).createOnnxModel()
    except (Exception, SystemExit) as error:
        raise EngineryError(
            f"caffe2onnx cannot convert the network: {type(error).__name__}: {error}",
            "Remove source.converter to use Enginery's own importer.",
        ) from error
    out.write_bytes(model.SerializeToString())


def _imported(module: str, fix: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, TypeError) as error:  # protobuf refuses old generated code with a TypeError
        package, reason = module.split(".")[0], str(error).splitlines()[0]
        raise EngineryError(f"{sys.executable} cannot import {package}: {reason}", fix) from error
