import subprocess
import sys

import pytest

from converters.errors import EngineryError
from pipelines import cli
from pipelines.config import inspection


@pytest.mark.parametrize(("fix", "shown"), [("Name the outputs.", False), ("The log names the node.", True)])
def test_a_frameworks_chatter_shows_only_if_the_error_points_to_it(monkeypatch, capfd, tmp_path, fix, shown):
    def inspect(*_):
        subprocess.run([sys.executable, "-c", "import sys; sys.stderr.write('chatter')"], check=True)
        raise EngineryError("It is refused.", fix)

    monkeypatch.setattr(inspection, "starter_config", inspect)
    (tmp_path / "model.pb").touch()
    assert cli.main(["init", str(tmp_path / "model.pb"), "--config", str(tmp_path / "enginery.yaml")]) == 1
    told = capfd.readouterr().err
    assert "It is refused." in told and ("chatter" in told) == shown
