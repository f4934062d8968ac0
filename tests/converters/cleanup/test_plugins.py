import numpy as np
import onnx
import pytest

from converters.cleanup.passes.plugins import drop_twins
from converters.errors import EngineryError
from tests.converters.cleanup.graphs import clean, write_graph


def model(tmp_path, op="Twice"):
    text = f"(float[1,2,4] x) => (float[4,2] y) {{ i = Identity(x) p = {op}<gain=2.0>(i) y = Reshape(p, s) }}"
    return write_graph(tmp_path / "m.onnx", text, s=[4, 2])


def twin(tmp_path, inputs="float[n,2,4] a"):
    text = f"({inputs}) => (float[n,2,4] b) {{ b = Mul(a, two) }}"
    return write_graph(tmp_path / "twin.onnx", text, opset=11, two=np.float32(2))


@pytest.mark.parametrize("op", ["Twice", "my.Twice"])
def test_a_twin_lets_every_check_run(op, tmp_path):
    cleaned = clean(model(tmp_path, op), plugin_ops={"Twice": {"twin": twin(tmp_path)}})

    assert set(cleaned.checks.values()) == {"passed"}
    feed = np.arange(24, dtype=np.float32).reshape(3, 2, 4)
    np.testing.assert_array_equal(cleaned.run({"x": feed})["y"], 2 * feed.reshape(3, 4, 2))
    drop_twins(cleaned.model, ["Twice"])
    assert not cleaned.model.functions
    assert cleaned.model.graph[0].attributes["gain"].value == 2


def test_without_a_twin_it_passes_through_unchecked(tmp_path):
    cleaned = clean(model(tmp_path), plugin_ops={"Twice": {"shapes": [[2, 4]]}})
    assert "Twice" in cleaned.ops
    assert cleaned.shapes["y"] == ("batch", 4, 2)
    assert set(cleaned.checks.values()) == {"not_run"}
    assert "could be checked" in cleaned.warnings


def test_a_baked_batch_behind_a_dynamic_input_is_seen_without_running(tmp_path):
    text = "(float[n,2,4] x) => (float[1,?] y) { p = Twice(x) y = Reshape(p, s) }"
    cleaned = clean(
        write_graph(tmp_path / "m.onnx", text, s=[1, -1]), plugin_ops={"Twice": {"shapes": [[2, 4]]}}
    )
    assert cleaned.model.graph[-1].inputs[1].const_value.numpy().tolist() == [-1, 8]


def test_unproved_batching_is_not_done_unasked(tmp_path):
    cleaned = clean(model(tmp_path), batch=1, plugin_ops={"Twice": {}})
    assert (cleaned.interface.inputs[0].shape, cleaned.shapes["y"]) == ((1, 2, 4), (4, 2))


def test_bad_declarations(tmp_path):
    with pytest.raises(EngineryError, match="a `twin` or its `shapes`"):
        clean(model(tmp_path), plugin_ops={"Twice": {}})
    with pytest.raises(EngineryError, match="Did you mean 'Twice'"):
        clean(model(tmp_path), plugin_ops={"twice": {}})
    with pytest.raises(EngineryError, match="twin has 2 inputs"):
        clean(model(tmp_path), plugin_ops={"Twice": {"twin": twin(tmp_path, "float[n,2,4] a, float[1] c")}})


def test_other_functions_are_inlined(tmp_path):
    source = model(tmp_path, "my.Twice")
    proto = onnx.load(source)
    function = '<domain: "my", opset_import: ["": 13]> Twice<gain>(a) => (b) { b = Add(a, a) }'
    proto.functions.append(onnx.parser.parse_function(function))
    onnx.save(proto, source)

    assert clean(source).ops == ["Add", "Reshape"]
    assert clean(source, plugin_ops={"Twice": {}}).ops == ["Twice", "Reshape"]
