"""A function and one line in the list make a pass, which is then reported and checked like any other."""

import pytest

from converters.cleanup import stage
from converters.cleanup.state import Change, rewrite, until_stable
from converters.errors import EngineryError
from tests.converters.cleanup.graphs import clean, write_graph


def clean_with(new_pass, tmp_path, monkeypatch):
    place = stage.PASSES.index(stage.check_results)
    monkeypatch.setattr(stage, "PASSES", (*stage.PASSES[:place], new_pass, *stage.PASSES[place:]))
    text = "(float[n,4] x) => (float[] y) { a = Elu(x) b = Tanh(a) y = Elu(b) }"
    return clean(write_graph(tmp_path / "m.onnx", text))


def first_elu_as(op_type):
    def edit(state):
        for node in state.graph:
            if node.op_type == "Elu":
                node.op_type = op_type
                return Change(f"wrote Elu as {op_type}", [node])
        return None

    return rewrite("elu", edit)


def test_a_new_rewrite_is_listed_and_checked_until_it_finds_nothing(tmp_path, monkeypatch):
    cleaned = clean_with(until_stable(first_elu_as("Celu")), tmp_path, monkeypatch)
    assert cleaned.ops == ["Celu", "Tanh", "Celu"]
    assert cleaned.repairs.count("elu") == 2
    assert cleaned.checks["elu"] == "passed"


def test_a_new_rewrite_that_changes_the_results_is_refused(tmp_path, monkeypatch):
    with pytest.raises(EngineryError, match="The check 'elu' failed"):
        clean_with(first_elu_as("Relu"), tmp_path, monkeypatch)
