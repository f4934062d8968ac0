import numpy as np

from converters.evaluate.runtime import Session
from tests.targets.graphs import graph


def test_large_weights_travel_beside_the_graph_and_the_model_keeps_its_own():
    text = (
        "(float[1,2100] x) => (float[3,700] y) <int64[2] s = {3, 700}> { p = MatMul(x, w) y = Reshape(p, s) }"
    )
    model, x = graph(text, w=(2100, 2100)), np.ones((1, 2100), np.float32)
    weights = model.graph.initializers["w"].const_value
    result = Session(model).run({"x": x})["y"]
    assert model.graph.initializers["w"].const_value is weights
    np.testing.assert_allclose(result.ravel(), (x @ weights.numpy()).ravel(), atol=1e-3)
