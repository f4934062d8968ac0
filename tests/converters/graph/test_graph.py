"""These tests walk, cut, edit and save a small graph, and run what comes of it."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from converters.errors import Unsupported
from converters.graph.cutting import (
    add_outputs,
    extract,
    remove_unused,
    remove_unused_inputs,
    replace_node,
    set_outputs,
    with_outputs,
)
from converters.graph.editing import constant_of, integers, names_in
from converters.graph.files import load_graph, save_graph
from converters.graph.initializers import add_initializer, set_constant
from converters.graph.names import key, label, name_of, tensors_of
from converters.graph.operators import WEIGHTED, axes_of, op
from converters.graph.shapes import fixed_sizes, forget_shapes, infer_shapes, rank_of, static_shape
from converters.graph.structure import ancestors, descendants, downstream, ragged, sole_reader

X = np.array([[1, -2]], np.float32)


@pytest.fixture
def model() -> ir.Model:
    text = """
    <ir_version: 8, opset_import: ["": 17]>
    main (float[N, 2] x, bool flag) => (float[N, 2] y, float[N, 2] chosen, int64[2] size)
        <float[2, 2] w = {2, 0, 0, 3}> {
        product = MatMul(x, w)
        positive = Relu(product)
        size = Shape(positive)
        y = MatMul(positive, w)
        negated = Neg(x)
        chosen = If(flag) <
            then_branch = yes () => (float[N, 2] a) { a = Abs(negated) },
            else_branch = no () => (float[N, 2] b) { b = Identity(negated) }
        >
    }"""
    return ir.from_proto(onnx.parser.parse_model(text))


def run(model: ir.Model, **feeds: np.ndarray) -> list[list]:
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    feeds = {"x": X, "flag": np.array(True)} | feeds
    results = session.run(None, {each.name: feeds[each.name] for each in session.get_inputs()})
    return [result.tolist() for result in results]


def names(values) -> set[str]:
    return set(map(name_of, values))


def test_ancestors_stop_at_refused_nodes_and_see_into_branches(model):
    tensors = tensors_of(model)
    assert names(ancestors([tensors["y"]])) == {"y", "positive", "product", "x", "w"}
    assert names(ancestors([tensors["positive"]], lambda node: op(node) not in WEIGHTED)) == {
        "positive",
        "product",
    }
    assert names(ancestors([tensors["chosen"]])) == {"chosen", "flag", "negated", "x"}


def test_a_shape_is_not_a_reader_of_values(model):
    tensors = tensors_of(model)
    assert names(descendants([tensors["product"]], lambda node: True)) == {"product", "positive", "y"}
    assert "size" in names(downstream(model.graph, [tensors["product"]]))
    assert key(sole_reader(tensors["positive"])) == "y"
    assert sole_reader(tensors["x"]) is None
    assert not ragged(model.graph)


def test_a_plugin_is_not_the_standard_operator_of_its_name(model):
    node = model.graph[0]
    assert (op(node), label(node)) == ("MatMul", "product")
    node.domain, node.name = "mine", "first"
    assert (op(node), label(node), key(node)) == ("", "first", "product")


def test_extract_copies_only_the_nodes_between(model):
    part = extract(infer_shapes(model), ["product"], ["y"])
    assert [node.op_type for node in part.graph] == ["Relu", "MatMul"]
    assert run(part, product=X) == [[[2, 0]]]


def test_a_fed_tensor_replaces_what_computed_it_in_the_copy_alone(model):
    part = with_outputs(model, ["y", "negated"], {"positive": ir.DataType.FLOAT})
    assert run(part, positive=X) == [[[2, -6]], [[-1, 2]]]
    assert len(part.graph) == 2
    assert run(model) == [[[4, 0]], [[1, 2]], [1, 2]]


def test_other_outputs_leave_only_what_they_need(model):
    tensors = tensors_of(model)
    add_outputs(model.graph, [tensors["y"], tensors["product"], tensors["product"]])
    assert [value.name for value in model.graph.outputs] == ["y", "chosen", "size", "product"]
    set_outputs(model, [tensors["product"]])
    remove_unused_inputs(model.graph)
    assert names(model.graph.inputs) == {"x"}
    assert run(model) == [[[2, -6]]]


def test_a_removed_branch_keeps_nothing_alive(model):
    replace_node(model.graph.outputs.pop(1).producer(), [])
    remove_unused(model)
    assert "negated" not in tensors_of(model)


def test_a_shared_constant_is_replaced_for_one_node(model):
    first, last = model.graph[0], tensors_of(model)["y"].producer()
    set_constant(first, 1, np.eye(2, dtype=np.float32), names_in(model.graph))
    assert run(model)[0] == [[2, 0]]
    set_constant(last, 1, np.ones((2, 2), np.float32), names_in(model.graph))
    assert run(model)[0] == [[1, 1]]
    assert len(model.graph.initializers) == 2


def test_integers_come_from_an_attribute_or_an_input(model):
    x, axes = model.graph.inputs[0], add_initializer(model.graph, "axes", np.array([0, -1]))
    assert integers(ir.node("Unsqueeze", [x, axes]), "axes", 1) == [0, -1]
    assert integers(ir.node("Unsqueeze", [x], {"axes": [1]}), "axes", 1) == [1]
    assert integers(ir.node("Unsqueeze", [x, x]), "axes", 1) is None


@pytest.mark.parametrize(
    ("op_type", "attributes", "opset", "axes"),
    [
        ("Softmax", {}, 13, [3]),
        ("Softmax", {}, 11, [1, 2, 3]),
        ("ArgMax", {}, 11, [0]),
        ("LayerNormalization", {"axis": -2}, 17, [2, 3]),
        ("ReduceMax", {"axes": [-1, 1]}, 13, [1, 3]),
        ("ReduceSum", {}, 13, [0, 1, 2, 3]),
        ("ReduceSum", {"noop_with_empty_axes": 1}, 13, []),
    ],
)
def test_the_axes_that_an_operator_works_along(op_type, attributes, opset, axes):
    assert axes_of(ir.node(op_type, [ir.val("x")], attributes), 4, opset) == axes


def test_computed_axes_are_not_taken_for_all_axes():
    with pytest.raises(Unsupported, match="computes its axes"):
        axes_of(ir.node("ReduceSum", [ir.val("x"), ir.val("axes")]), 4, 13)


def test_shapes_are_inferred_and_forgotten(model):
    tensors = tensors_of(infer_shapes(model))
    assert (fixed_sizes(tensors["product"]), rank_of(tensors["product"])) == ([None, 2], 2)
    assert (static_shape(tensors["product"]), static_shape(tensors["size"])) == (None, (2,))
    forget_shapes(model)
    assert (fixed_sizes(tensors["product"]), rank_of(tensors["product"])) == ([], None)


@pytest.mark.parametrize("apart", [False, True])
def test_weights_are_saved_inside_or_apart(model, tmp_path, apart):
    large = np.arange(1 << 15, dtype=np.float32)
    add_initializer(model.graph, "large", large)
    save_graph(model, tmp_path / "model.onnx", weights_apart=apart)
    assert (tmp_path / "model.onnx.data").exists() == apart
    assert np.array_equal(constant_of(load_graph(tmp_path / "model.onnx").graph.initializers["large"]), large)
