import os
from pathlib import Path

import pytest

import converters  # noqa: F401  (turns ONNX Runtime's telemetry off before any test imports it)

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def corpus():
    """The folder of real models and photos."""
    folder = Path(os.environ.get("ENGINERY_CORPUS", ROOT.parent / "shared" / "corpus")).resolve()
    if not folder.is_dir():
        pytest.skip("needs the corpus of real models: set ENGINERY_CORPUS to its folder")
    return folder


@pytest.fixture(scope="session")
def vision_python():
    """An interpreter with torchvision, timm, transformers and Ultralytics, as a user's own would be."""
    if not (python := os.environ.get("ENGINERY_VISION")):
        pytest.skip("needs the model libraries: set ENGINERY_VISION to an interpreter that has them")
    return python
