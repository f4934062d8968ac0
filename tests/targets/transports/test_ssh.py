"""The ssh transport against a real sshd, with the real RTX builder or, to hold a build open, the fake."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from converters.errors import EngineryError, TransientError
from targets.build import judge
from targets.kit.script import files
from targets.settings.build import Transport
from targets.transports import ssh
from tests.targets.kit.boards import FakeBoard, build
from tests.targets.kit.graphs import classic, make_kit
from tests.targets.transports.processes import install_fake_docker, is_gone
from tests.targets.transports.sshd import sshd, wait_until  # noqa: F401

# ruff: noqa: F811


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(ssh, "RETRY_PAUSES", (0.1, 0.1))


def test_rtx_builds_behind_sshd_and_only_what_the_board_lacks_is_sent(sshd, tmp_path, capsys):
    pytest.importorskip("tensorrt_rtx")
    transport = Transport(**sshd.settings(remote_folder="~/it's $(here); `too`"))
    root = sshd.folder / "it's $(here); `too`" / "enginery"

    def files_sent(kit):
        assert (build(kit, transport) / "model.engine").read_bytes().startswith(b"vtrt")
        log = capsys.readouterr().out
        assert "[I] Engine generation completed" in log
        return int(re.search(r"Sending (\d+) of", log)[1])

    kit = make_kit(tmp_path / "first")
    assert files_sent(kit) == len(files.contents(kit)) + 1
    assert files_sent(kit) == 0
    (root / "files" / files.sha256(kit / "model.onnx")).write_bytes(b"damaged")
    assert files_sent(kit) == 1
    assert files_sent(make_kit(tmp_path / "second", seed=1)) == 4  # the graph, two outputs and their list
    assert not list((root / "jobs").iterdir())


def test_timing_cache_and_a_later_check_cross_the_link(sshd, tmp_path):
    board = FakeBoard(tmp_path, workspace=1 << 40)
    kit, transport = make_kit(tmp_path, classic("8.5")), Transport(**sshd.settings(python=str(board.python)))
    with pytest.raises(EngineryError, match="larger workspace"):
        build(kit, transport)
    after_failure = (tmp_path / "timing.cache").read_bytes()
    board.set()
    engine = build(kit, transport) / "model.engine"
    assert after_failure
    assert (tmp_path / "timing.cache").read_bytes() == after_failure + b"t"
    assert judge(build(kit, transport, "again", engine=engine) / "check.json").checks[0].status == "passed"


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"ssh": "unknown"}, "host key of 'unknown' is unknown"),
        ({"ssh": "locked"}, "accepted none of your keys"),
        ({"python": "no-such-python"}, "could not be started on 'board'.*no-such-python"),
        ({"remote_folder": "/dev/null"}, "A command on 'board' failed"),
    ],
)
def test_lasting_faults_are_named_and_not_retried(sshd, tmp_path, settings, said):
    with pytest.raises(EngineryError, match=said) as raised:
        build(make_kit(tmp_path), Transport(**sshd.settings(**settings)))
    assert not isinstance(raised.value, TransientError)


def test_a_dead_board_is_a_passing_fault(sshd, tmp_path):
    sshd.stop()
    with pytest.raises(TransientError, match=r"'board' cannot be reached.*refused"):
        build(make_kit(tmp_path), Transport(**sshd.settings()))


@pytest.fixture
def under_way(sshd, tmp_path):
    """A board, and the future of a build that has reached its builder and would stay there."""
    board = FakeBoard(tmp_path, build_seconds=600, slow_layers=1)
    transport = Transport(**sshd.settings(python=str(board.python), timeout=120))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(build, make_kit(tmp_path, classic("8.5")), transport)
        wait_until(lambda: board.builds)
        yield board, running


def test_a_dropped_link_stops_its_builder_and_is_retried(sshd, under_way):
    board, running = under_way
    board.set()
    sshd.drop_links()
    assert judge(running.result(60) / "check.json").checks[0].status == "passed"
    first, _ = board.builds
    assert is_gone(first["pid"])


def test_a_board_that_dies_in_a_build_is_given_up_but_not_its_timings(sshd, under_way, tmp_path):
    board, running = under_way
    wait_until((tmp_path / "timing.cache").exists)
    sshd.stop()
    assert isinstance(running.exception(60), TransientError)
    wait_until(lambda: is_gone(board.builds[0]["pid"]))
    assert (tmp_path / "timing.cache").read_bytes() == b"t"


def test_docker_over_ssh_mounts_the_folders_that_were_sent(sshd, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    calls = install_fake_docker(sshd.folder / "bin")
    out = build(make_kit(tmp_path), Transport(**sshd.settings(docker="trt:1", python=sys.executable)))
    assert (out / "model.engine").read_bytes().startswith(b"vtrt")
    assert f"source={sshd.folder}/.cache/enginery/jobs/" in " ".join(calls()[-1])
