"""This module makes the predictor/ of a build's folder, which works without Enginery."""

import functools
from pathlib import Path

from converters import errors
from targets.kit.modules import PREDICTOR, with_imports

PACKAGE = "predictor/"

_INIT = '''"""This package runs the engine of the folder in which it lies. Enginery wrote it.

    python3 -m predictor PHOTOS --out FOLDER

    from predictor import Predictor
    boxes = Predictor(".")("photo.jpg").boxes

It needs Python 3.6 or later, NumPy, Pillow and TensorRT.
"""

import os
import platform

if platform.machine() == "aarch64":
    os.environ.setdefault("OPENBLAS_CORETYPE", "ARMV8")  # or NumPy 1.19.5 crashes on import on a Jetson

from .drawing import draw
from .errors import EngineryError
from .predicting import Predictor
from .prediction import Prediction

__all__ = ["EngineryError", "Prediction", "Predictor", "draw"]
'''


@functools.cache
def predictor_files() -> dict[str, bytes]:
    """By their paths in the build's folder."""
    modules = [*with_imports([PREDICTOR / "__main__.py", PREDICTOR / "serving.py"]), Path(errors.__file__)]
    sources = {m.name: m.read_bytes().replace(b"from converters.errors ", b"from .errors ") for m in modules}
    return {PACKAGE + name: source for name, source in (sources | {"__init__.py": _INIT.encode()}).items()}
