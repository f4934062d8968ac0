import numpy as np
import pytest

from converters.evaluate.compare import compare
from converters.evaluate.runtime import CannotRun


@pytest.mark.parametrize(
    ("actual", "status"),
    [
        ({"y": [100, 0.005, np.inf]}, "passed"),
        ({"y": [100, 0.02, np.inf]}, "failed"),
        ({"y": [100, np.nan, np.inf]}, "failed"),
        ({"y": [100, 0, 1]}, "failed"),
        ({"y": [[100, 0, np.inf]]}, "failed"),
        ({}, "failed"),
    ],
)
def test_differences_count_against_the_largest_value(actual, status):
    arrays = {name: np.float32(values) for name, values in actual.items()}
    assert compare("same", [({"y": np.float32([100, 0, np.inf])}, arrays)]).status == status


def test_nothing_finite_is_no_proof():
    outputs = {"y": np.float32([np.nan])}
    assert compare("same", [(outputs, outputs)]).status == "not_run"
    outputs["sound"] = np.float32([1])
    assert compare("same", [(outputs, outputs)]).status == "not_run"


def test_a_run_that_cannot_be_made_does_not_excuse_an_earlier_difference():
    def runs(first):
        yield {"y": np.float32([1])}, {"y": np.float32([first])}
        raise CannotRun("no kernel")

    assert compare("same", runs(2)).status == "failed"
    with pytest.raises(CannotRun):
        compare("same", runs(1))
