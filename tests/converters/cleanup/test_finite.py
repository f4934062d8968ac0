import numpy as np
import pytest

from converters.errors import EngineryError
from tests.converters.cleanup.graphs import clean, write_graph

PICTURE = "(float[1,3,4,4] x) => "
SCORES = PICTURE + "(float[1,3,4,4] y) "
CLASSES = PICTURE + "(int64[1,1,4,4] y) "
ONE, ZERO = np.ones(3, "f4"), np.zeros(3, "f4")


def weights(value, dtype="f4"):
    array = np.ones((3, 3, 1, 1), dtype)
    array[1, 1] = value
    return array


@pytest.mark.parametrize(
    ("graph", "constants", "message"),
    [
        (SCORES + "{y = Conv(x, w)}", {"w": weights(np.nan)}, "'w' hold NaN"),
        (SCORES + "{y = Conv(x, w)}", {"w": weights(np.inf)}, "'w' hold infinity"),
        (SCORES + "{f = Cast<to=1>(w) y = Conv(x, f)}", {"w": weights(np.nan, "f2")}, "'w' hold NaN"),
        (CLASSES + "{c = Conv(x, w) y = ArgMax<axis=1>(c)}", {"w": weights(np.nan)}, "'w' hold NaN"),
        (SCORES + "{d = Sub(x, x) q = Div(d, d) y = Tanh(q)}", {}, "'y' is NaN.*from the Div"),
        (CLASSES + "{d = Sub(x, x) q = Div(d, d) y = ArgMax<axis=1>(q)}", {}, "'q' is NaN"),
        (SCORES + "{y = Div(x, zero)}", {"zero": np.float32(0)}, "'y' is NaN or infinite"),
        (
            SCORES + "{y = BatchNormalization(x, one, zero, zero, variance)}",
            {"one": ONE, "zero": ZERO, "variance": np.float32([1, -1, 1])},
            "from the BatchNormalization",
        ),
        (
            PICTURE + "(float[1,3,4,4] y, float[1,3,4,4] z) {y = Relu(x) d = Sub(x, x) z = Div(d, d)}",
            {},
            "'z' is NaN",
        ),
    ],
)
def test_a_model_that_gives_no_numbers_is_refused(tmp_path, graph, constants, message):
    with pytest.raises(EngineryError, match=message):
        clean(write_graph(tmp_path / "model.onnx", graph, **constants))


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("{y = Log(x)}", {}),
        ("{y = Add(x, mask)}", {"mask": np.float32([0, 0, 0, -np.inf])}),
        (
            "{k = Greater(x, zero) y = Where(k, x, filler)}",
            {"zero": np.float32(0), "filler": np.float32(np.nan)},
        ),
    ],
)
def test_masks_fillers_and_functions_of_positive_inputs_are_no_fault(tmp_path, body, constants):
    assert clean(write_graph(tmp_path / "model.onnx", SCORES + body, **constants)).shapes["y"][1:] == (
        3,
        4,
        4,
    )


def test_the_stated_preprocessing_decides_what_the_model_must_be_defined_for(tmp_path):
    source = write_graph(tmp_path / "model.onnx", SCORES + "{y = Sqrt(x)}")
    assert clean(source, preprocess={"std": 255}).checks["batch independence"] == "passed"
    with pytest.raises(EngineryError, match="is NaN"):
        clean(source, preprocess={"mean": 128, "std": 128})
