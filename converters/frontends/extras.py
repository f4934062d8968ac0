"""This module says what to install when a framework is missing.

Call it in the exporter's process, to judge the environment of `source.python`. It keeps to Python 3.6.
"""

import importlib.util
import sys

from converters.errors import EngineryError

_PACKAGES = {
    "tensorflow": "tensorflow tf2onnx tf-keras",
    "torch": "torch safetensors onnxscript",
    "timm": "timm onnxscript",
    "transformers": "transformers torch torchvision timm onnxscript",
    "ultralytics": "ultralytics onnxscript",
    "torchvision": "torchvision onnxscript",
}


def require_extra(extra: str, *modules: str) -> None:
    """Fails unless every module can be imported. It imports none of them."""
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    if missing:
        raise EngineryError(
            f"Exporting this model needs {' and '.join(missing)}, which {sys.executable} does not have.",
            f"Run `{sys.executable} -m pip install {_PACKAGES[extra]}`, or name an interpreter that has "
            f"{' and '.join(missing)} with --python, which is source.python in a config.",
        )


def require_library(name: str) -> None:
    """For a family's library, whose install brings PyTorch."""
    if name in _PACKAGES:
        require_extra(name, name)
