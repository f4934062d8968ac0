import pytest

from converters.errors import EngineryError
from converters.isolation.call import Crashed, call_isolated


def test_a_result_comes_back_and_our_front_ends_hide_no_library():
    assert call_isolated("json:loads", {"s": "[1]"}) == [1]
    assert call_isolated("importlib.util:find_spec", {"name": "pytorch"}) is None


def test_a_users_error_keeps_its_fix_and_any_other_its_type():
    with pytest.raises(EngineryError, match="Valid names"):
        call_isolated(
            "converters.frontends.inputs:known_name", {"name": "a", "valid": ["b"], "key": "inputs"}
        )
    with pytest.raises(EngineryError, match="JSONDecodeError"):
        call_isolated("json:loads", {"s": "["})


def test_a_crash_and_a_missing_interpreter_are_named():
    with pytest.raises(Crashed, match="exited with status 3"):
        call_isolated("os:_exit", {"status": 3})
    with pytest.raises(EngineryError, match="not an executable here"):
        call_isolated("json:loads", {}, "/no/such/python")
