"""A format that differs from INT8 in every field goes through the same code."""

import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from converters.errors import EngineryError
from converters.graph.editing import constant_of
from converters.graph.files import load_graph
from converters.graph.shapes import infer_shapes
from converters.precision.formats.fp8 import FP8
from converters.precision.formats.int8 import INT8
from converters.precision.formats.number_format import NumberFormat
from converters.precision.formats.scales import round_to_nearest
from converters.precision.formats.table import FORMATS
from converters.precision.quantization.placement import place
from converters.precision.quantization.qdq import insert_qdq
from converters.precision.record import Plan
from converters.precision.simulation import simulated
from converters.precision.statistics.methods import choose_range, methods_for
from converters.precision.tuning.rounding import round_with_feedback
from converters.predictor.metrics import sqnr_db
from tests.converters.precision.networks import Net, inputs, run
from tests.converters.precision.test_methods import NORMAL, distribution

E5M2 = NumberFormat(
    name="e5m2",
    element_type="FLOAT8E5M2",
    opset=19,
    ir_version=9,
    largest=57344,
    lowest=-57344,
    per_channel_weights=False,
    forms=("qdq",),
    round=lambda values: (
        values.clip(-57344, 57344).astype(ir.DataType.FLOAT8E5M2.numpy()).astype(values.dtype)
    ),
    spacing=lambda values: 2 ** (np.floor(np.log2(np.maximum(values, 2.0**-14))) - 2),
)


def one_layer(folder, opset):
    net = Net(opset=opset)
    return infer_shapes(load_graph(net.save(folder, net.conv("only", net.x, 3, 8, relu=False))))


@pytest.mark.parametrize(
    ("fmt", "scales", "sqnr"), [(INT8, (8,), (35, 50)), (FP8, (8,), (25, 33)), (E5M2, (), (18, 28))]
)
def test_a_formats_rounding_is_that_of_its_qdq_nodes(tmp_path, monkeypatch, fmt, scales, sqnr):
    monkeypatch.setitem(FORMATS, fmt.name, fmt)
    values, written = inputs(4), one_layer(tmp_path, 19)
    plan = Plan(precision="fp16", form="qdq", ranges={"x": float(np.abs(values).max())})
    exact = run(written, values)
    simulation = run(simulated(one_layer(tmp_path, 17), plan.replace(precision=fmt.name)), values)
    insert_qdq(written, place(written.graph, "qdq", ()), plan.ranges, fmt)
    onnx.checker.check_model(ir.to_proto(written), full_check=True)
    _, scale, zero = written.graph[-1].inputs[1].producer().inputs
    assert (constant_of(scale).shape, zero.dtype.name) == (scales, fmt.element_type)
    assert sqnr_db([(simulation, run(written, values))]) > 100
    assert sqnr[0] < sqnr_db([(exact, simulation)]) < sqnr[1]


def test_error_feedback_ends_on_the_formats_values():
    weights = np.random.default_rng(0).normal(size=(8, 8, 3, 3)).astype(np.float32)
    tuned, nearest = round_with_feedback(weights, E5M2), round_to_nearest(weights, 0, E5M2)
    np.testing.assert_allclose(round_to_nearest(tuned, 0, E5M2), tuned, rtol=1e-6)
    assert (tuned - weights).sum((2, 3)).std() < (nearest - weights).sum((2, 3)).std()


def test_entropy_is_only_for_integers():
    assert methods_for(INT8, "entropy") == ["entropy"]
    assert methods_for(E5M2, "auto") == ["minmax"]
    with pytest.raises(EngineryError, match="'entropy' is not for E5M2"):
        methods_for(E5M2, "entropy")


def test_a_float_format_gains_nothing_from_clipping():
    normal = distribution(NORMAL)
    assert choose_range(normal, "mse", INT8) < choose_range(normal, "mse", E5M2)


def test_the_table_imports_nothing_heavy():
    code = "import sys, converters.precision.formats.table; print({'numpy', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
