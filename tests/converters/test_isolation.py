import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from converters.errors import EngineryError
from converters.frontends.declared import Declared
from converters.isolation.call import Child, Crashed, call_isolated


def test_a_result_comes_back_and_our_front_ends_hide_no_library():
    assert call_isolated("json:loads", {"s": "[1]"}) == [1]
    assert call_isolated("importlib.util:find_spec", {"name": "pytorch"}) is None


def test_a_users_error_keeps_its_fix_and_any_other_its_type():
    with pytest.raises(EngineryError, match="Valid names"):
        call_isolated("converters.frontends.inputs:known_name", {"name": "a", "valid": ["b"]})
    with pytest.raises(EngineryError, match="JSONDecodeError"):
        call_isolated("json:loads", {"s": "["})


def test_a_crash_and_a_missing_interpreter_are_named():
    with pytest.raises(Crashed, match="exited with status 3"):
        call_isolated("os:_exit", {"status": 3})
    with pytest.raises(EngineryError, match="not an executable here"):
        call_isolated("json:loads", {}, "/no/such/python")


@pytest.mark.parametrize("python", [None, "ENGINERY_PYTHON36"])
def test_paths_and_arrays_pass_between_versions_of_python_and_numpy(python):
    if python and not os.environ.get(python):
        pytest.skip(f"needs {python}")
    arrays = [
        np.arange(600_000, dtype=np.float32).reshape(2, -1).T,
        np.array(True),
        np.zeros((0, 3), "int64"),
    ]
    sent = {("layer", 1): Path("a/b"), "arrays": arrays, "scalar": np.float32(0.5)}
    back = call_isolated("copy:copy", {"x": sent}, python and os.environ[python])
    assert (back["layer", 1], back["scalar"]) == (Path("a/b"), 0.5)
    for array, copy in zip(arrays, back["arrays"], strict=True):
        np.testing.assert_array_equal(copy, array, strict=True)


def test_a_child_asks_in_the_middle_of_its_call_and_records_keep_their_type():
    with Child() as child:
        child.call("converters.isolation.channel:ask", {"question": Declared("x", "float32", None)})
        assert child.result(lambda question: question._replace(shape=[3])).shape == [3]


def test_another_librarys_object_is_no_message():
    with pytest.raises(TypeError, match=r"fractions\.Fraction cannot be part of a message"):
        call_isolated("fractions:Fraction", {"numerator": 1})


def test_a_killed_child_is_named_though_its_fork_holds_the_pipe(tmp_path, monkeypatch):
    (tmp_path / "doomed.py").write_text(
        "import os, time\n"
        "if fork := os.fork():\n"
        "    open(os.path.join(os.path.dirname(__file__), 'fork'), 'w').write(str(fork))\n"
        "    os.kill(os.getpid(), 9)\n"
        "time.sleep(120)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    started = time.monotonic()
    with pytest.raises(Crashed, match=r"(?s)killed by SIGKILL.*memory runs out"):
        call_isolated("doomed:run", {"unread": bytes(1 << 23)})
    os.kill(int((tmp_path / "fork").read_text()), signal.SIGKILL)
    assert time.monotonic() - started < 60
