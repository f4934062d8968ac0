import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.pipelines.hubs.fake_hub import FakeHub


@pytest.fixture(scope="session")
def saved(tmp_path_factory, vision_python):
    """The folder of the models that cases.py saves."""
    folder = tmp_path_factory.mktemp("saved")
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "home")}
    subprocess.run([vision_python, Path(__file__).with_name("cases.py"), folder], env=environment, check=True)
    return folder


@pytest.fixture(scope="session")
def outcomes(saved):
    return json.loads((saved / "outcomes.json").read_text())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A fake hub, with an empty cache and a made-up token."""
    fake = FakeHub()
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", fake.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_TOKEN", "hf_madeUpToken")
    monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield fake
    fake.stop()
