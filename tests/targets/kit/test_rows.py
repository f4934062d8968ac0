import numpy as np
import pytest

from converters.graph.interface import Interface
from converters.predictor.agreement import compare_engine
from converters.predictor.outputs import Rows
from converters.settings.precision import Accuracy
from targets.kit.recording import limits_for, record_runs
from targets.prepare import prepare_target
from targets.settings.build import BuilderOptions, KitSettings
from targets.settings.graph import PrepareSettings
from tests.converters.cleanup.graphs import clean, write_graph
from tests.targets.graphs import platform

FP32, INT8 = (limits_for(precision, Accuracy()) for precision in ("fp32", "int8"))
RTX, ROOM = platform("rtx"), 100
RNG = np.random.default_rng(0)
FOUND = np.column_stack([RNG.uniform(0, 640, (10, 4)), np.linspace(0.95, 0.3, 10), RNG.integers(80, size=10)])
NONE = FOUND[:0]


def padded(rows, filler=0):
    table = np.full((1, ROOM, 6), filler, np.float32)
    table[0, : len(rows)] = rows
    return {"y": table, "y_count": np.int32([[len(rows)]])}


def verdict(wanted, got, limits=FP32):
    return compare_engine([(wanted, got)], limits, None, [Rows({"y": (1, ROOM, 6)}, "y_count")])


@pytest.mark.parametrize(
    ("wanted", "got", "limits", "status"),
    [
        (FOUND, FOUND[[1, 0, *range(2, 10)]], FP32, "passed"),
        (FOUND, FOUND[:-1], FP32, "passed"),
        (FOUND, FOUND[::-1], FP32, "failed"),
        (FOUND[::-1], FOUND[-2::-1], FP32, "passed"),
        (FOUND, FOUND * [1.001, 1, 1, 0.999, 1.005, 1], FP32, "passed"),
        (FOUND, FOUND * [1.05, 1, 1, 0.95, 0.9, 1], INT8, "passed"),
        (FOUND, FOUND[1:], FP32, "not_run"),
        (FOUND, FOUND[:5], FP32, "failed"),
        (FOUND, NONE, INT8, "failed"),
        (NONE, FOUND, INT8, "failed"),
        (FOUND, FOUND * [1, 1, 1, 1, 0.5, 1], FP32, "failed"),
        (FOUND, FOUND + np.eye(6)[5], INT8, "failed"),
        (FOUND, FOUND[:, [1, 0, 3, 2, 4, 5]], INT8, "failed"),
        (FOUND, np.tile(FOUND, (2, 1)), FP32, "failed"),
        (NONE, NONE, FP32, "not_run"),
        (FOUND[:1] * 0, FOUND[:1] * 0, FP32, "not_run"),
    ],
)
def test_real_rows_are_compared_as_sets(wanted, got, limits, status):
    assert verdict(padded(wanted), padded(got), limits).status == status


def test_padding_does_not_hide_wrong_indices():
    wanted, got = (padded(np.full((3, 6), index) + np.arange(3)[:, None]) for index in (5, 50))
    assert verdict(wanted, got, INT8).status == "failed"


def test_the_count_and_the_padding_must_be_sound():
    assert "beyond those" in verdict(padded(FOUND), padded(FOUND, filler=7)).detail
    assert "do not fit" in verdict(padded(FOUND), padded(FOUND) | {"y_count": np.int32([[101]])}).detail
    assert verdict(padded(FOUND), padded(FOUND) | {"y_count": np.int32([[ROOM]])}).status == "failed"


@pytest.mark.parametrize("filler", [0, -1, 0.5])
def test_a_model_that_pads_itself(filler):
    def status(*sides):
        pair = tuple({"y": padded(rows, filler)["y"].swapaxes(1, 2)} for rows in sides)
        return compare_engine([pair], FP32, None, [Rows({"y": (6, ROOM, 1)}, None)]).status

    assert status(FOUND, FOUND[-2::-1]) == "passed"
    assert status(FOUND, FOUND[:2]) == "failed"
    assert status(NONE, NONE) == "not_run"


def test_the_kit_learns_of_the_rows_from_cleanup(tmp_path):
    text = """(float[1,50,3] x) => (float[] y) {
        rows = Squeeze(x, zero) score = Gather<axis=1>(rows, first) mask = Greater(score, half)
        y = Compress<axis=0>(rows, mask) }"""
    cleaned = clean(write_graph(tmp_path / "m.onnx", text, zero=[0], first=0, half=np.float32(0.5)))
    prepare_target(cleaned.path, None, PrepareSettings(platform=RTX), tmp_path)
    assert Interface.beside(tmp_path / "model.onnx").padding.seam == ("x",)
    spec = record_runs(tmp_path, KitSettings(platform=RTX, builder=BuilderOptions()), tmp_path)
    assert spec.rows == [Rows({"y": (1, 50, 3)}, "y_count")]
    runs = [{name: np.load(tmp_path / path) for name, path in run.outputs.items()} for run in spec.runs]
    assert compare_engine([(run, run) for run in runs], spec.limits, None, spec.rows).status == "passed"
    assert (
        compare_engine([(run, run | {"y": -run["y"]}) for run in runs], spec.limits, None, spec.rows).status
        == "failed"
    )


def test_only_one_column_of_0_to_1_excuses_a_lost_row():
    """Each row has the lowest value of some column."""
    shares = np.tile(0.9 - 0.8 * np.eye(6), (2, 1))
    assert verdict(padded(shares), padded(NONE), INT8).status == "failed"


@pytest.mark.parametrize(("threshold", "compared"), [(0.5, True), (2, False)])
def test_a_sum_of_no_rows_is_not_compared(threshold, compared, tmp_path):
    text = """(float[1,50] x) => (float[] y) {
        v = Squeeze(x, zero) mask = Greater(v, limit) rows = Compress(v, mask) y = ReduceSum(rows) }"""
    cleaned = clean(write_graph(tmp_path / "m.onnx", text, zero=[0], limit=np.float32(threshold)))
    prepare_target(cleaned.path, None, PrepareSettings(platform=RTX), tmp_path)
    spec = record_runs(tmp_path, KitSettings(platform=RTX, builder=BuilderOptions()), tmp_path)
    assert (spec.uncompared is None) == compared
