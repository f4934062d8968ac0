"""ONNX Runtime reads these nodes rightly, so only their form can show that a parser will."""

import numpy as np
import pytest

from converters.editing import constant_of
from converters.graphs import load_graph
from converters.interface import Interface
from converters.precision.plan import plan_precision
from converters.settings.precision import PlanSettings, Scheme
from converters.settings.shapes import Span
from targets.prepare import prepare_target
from targets.settings.graph import PrepareSettings
from tests.targets.graphs import platform, prepared, saved
from tests.targets.lowering.cases import case, operators

HALF = "float16[batch,4,7,8]"


def only(op_type, folder, model, version, **more):
    graph = load_graph(prepared(folder, model, version, **more)[1] / "model.onnx").graph
    return [node for node in graph if node.op_type == op_type][-1]


@pytest.mark.parametrize(
    ("name", "op_type", "attribute", "misreading", "reading"),
    [
        ("shape_range", "Shape", "end", "8.6", "10.0"),
        ("smallest", "TopK", "largest", "8.2", "8.5"),
        ("constant_integer", "Constant", "value_int", "8.5", "10.0"),
    ],
)
def test_an_attribute_is_kept_only_where_it_is_read(name, op_type, attribute, misreading, reading, tmp_path):
    assert attribute not in only(op_type, tmp_path / "old", operators()[name], misreading).attributes
    assert attribute in only(op_type, tmp_path / "new", operators()[name], reading).attributes


def test_tensorrt_9_gets_a_reductions_axes_as_an_attribute(tmp_path):
    assert list(only("ReduceMean", tmp_path, operators()["reductions"], "9.3").attributes["axes"].value) == [
        1,
        -1,
    ]


@pytest.mark.parametrize("version", ["8.6", "10.3", "rtx"])
def test_a_mistaken_default_is_written_out_for_every_later_release(version, tmp_path):
    assert only("Trilu", tmp_path, operators()["trilu_by_default"], version).attributes["upper"].value == 1


def test_linear_sampling_is_left_to_the_default(tmp_path):
    model = case('y = GridSample <mode="linear"> (x, g)', "float[1,4,7,8]", g=(1, 7, 8, 2))
    assert "mode" not in only("GridSample", tmp_path, model, "10.3").attributes


def test_an_index_from_the_end_is_counted_from_the_start(tmp_path):
    assert constant_of(only("Gather", tmp_path / "old", operators()["gather_last"], "8.0").inputs[1]) == 3
    assert constant_of(only("Gather", tmp_path / "new", operators()["gather_last"], "8.2").inputs[1]) == -1
    model = case("y = Gather <axis=1> (x, i)", "float[batch,n]", "float[batch,2]", "int64[2] i = {-1, 0}")
    dynamic = only("Gather", tmp_path / "dynamic", model, "7.1", axes={"n": Span(min=2, max=5)})
    assert dynamic.inputs[1].producer().op_type == "Add"


def test_cropping_leaves_the_pad(tmp_path):
    assert constant_of(only("Pad", tmp_path, operators()["pad_crops"], "10.3").inputs[1]).min() == 0


@pytest.mark.parametrize(
    ("version", "precision", "bindings", "inside"),
    [
        ("8.2", "fp32", "float32", np.float32),
        ("8.2", "fp16", "float16", np.float32),
        ("rtx", "fp32", "float16", np.float16),
    ],
)
def test_a_float16_model_gets_the_types_that_its_builder_takes(
    version, precision, bindings, inside, tmp_path
):
    bounds = {"low": np.array(0, np.float16), "high": np.array(0.5, np.float16)}
    clean, plan = saved(case("y = Clip(x, low, high)", HALF, **bounds), tmp_path / "clean.onnx"), None
    if precision == "fp16":
        (plan := tmp_path / "plan").mkdir()
        plan_precision(clean, None, PlanSettings(), Scheme(precision="fp16"), plan)
    (out := tmp_path / "out").mkdir()
    prepare_target(clean, plan, PrepareSettings(platform=platform(version), precision=precision), out)
    interface = Interface.beside(out / "model.onnx")
    assert [each.dtype for each in (*interface.inputs, *interface.outputs)] == [bindings] * 2
    clip = next(node for node in load_graph(out / "model.onnx").graph if node.op_type == "Clip")
    assert constant_of(clip.inputs[2]).dtype == inside
