"""This module has what our process calls. TensorFlow is imported only once its environment is set."""

from __future__ import annotations

import gc
import logging
import os
import sys
from pathlib import Path

from converters.frontends.declared import Declared
from converters.frontends.extras import require_extra
from converters.tensorflow.messages import Conversion, Request

_KERAS_HOOK = "keras.src.optimizers"
"""The module by which TensorFlow loads Keras. It carries on if that cannot be imported."""


def export(request: Request, folder: Path) -> Conversion:
    _set_up(request.kind)
    from converters.tensorflow.worker.exporting import export_into

    return export_into(folder, request)


def describe(request: Request) -> tuple[list[Declared], list[Declared]]:
    _set_up(request.kind)
    from converters.tensorflow.worker.exporting import describe_ends

    return describe_ends(request)


def _set_up(kind: str) -> None:
    require_extra("tensorflow", "tensorflow", "tf2onnx")
    # TensorFlow and tf2onnx make millions of objects that stay, and the collector would go over them all.
    gc.set_threshold(1_000_000)
    # A GPU's TF32 would spoil the reference. On a CPU, only oneDNN runs channels-first convolutions.
    os.environ.update(CUDA_VISIBLE_DEVICES="-1", KERAS_BACKEND="tensorflow", TF_ENABLE_ONEDNN_OPTS="1")
    os.environ.pop("TF_USE_LEGACY_KERAS", None)
    # Or the log fills with notes on the missing GPU and on deprecated calls.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.getLogger("tensorflow").addFilter(lambda record: "deprecated" not in record.getMessage())
    if kind != "keras" and _KERAS_HOOK not in sys.modules:
        _import_without_keras()


def _import_without_keras() -> None:
    """TensorFlow imports Keras, and so pandas and more, for Python objects that a graph doesn't have."""
    sys.modules[_KERAS_HOOK] = None  # type: ignore[assignment]
    try:
        import tensorflow  # noqa: F401
    finally:
        del sys.modules[_KERAS_HOOK]
