import numpy as np
import pytest

from converters.precision.formats.int8 import INT8
from converters.precision.statistics.histogram import TensorStatistics
from converters.precision.statistics.methods import METHODS, Distribution, choose_range

RNG = np.random.default_rng(0)
NORMAL = RNG.normal(size=400_000)
HEAVY_TAIL = np.maximum(RNG.normal(size=400_000), 0) * RNG.lognormal(0, 1, 400_000)


def distribution(values):
    values = values.astype(np.float32).reshape(1, 1, -1)
    tensor = TensorStatistics.empty(1, signed=True)
    tensor.count(np.abs(values).max(2), values)
    return Distribution.of(tensor)


def squared_error(values, limit):
    step = limit / 127
    return np.mean((np.rint(values / step).clip(-127, 127) * step - values) ** 2)


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_minmax_and_percentile_agree_with_numpy_at_any_scale(scale):
    values = NORMAL * scale
    assert choose_range(distribution(values), "minmax", INT8) == pytest.approx(np.abs(values).max())
    expected = np.percentile(np.abs(values), 99.9)
    assert choose_range(distribution(values), "percentile", INT8, 99.9) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("values", [NORMAL, HEAVY_TAIL])
def test_mse_finds_the_least_error_and_entropy_never_strays_far(values):
    best = min(squared_error(values, limit) for limit in np.abs(values).max() * np.linspace(0.2, 1, 41))
    assert squared_error(values, choose_range(distribution(values), "mse", INT8)) < best * 1.05
    assert squared_error(values, choose_range(distribution(values), "entropy", INT8)) < best * 4.5


def test_entropy_clips_the_tail_of_a_bell():
    assert 2.5 < choose_range(distribution(NORMAL), "entropy", INT8) < np.abs(NORMAL).max()


@pytest.mark.parametrize("method", METHODS)
def test_constant_tensors_keep_their_value(method):
    assert choose_range(distribution(np.zeros(9)), method, INT8) == 0
    assert choose_range(distribution(np.full(9, 3.0)), method, INT8) == pytest.approx(3, rel=0.04)
