"""Small ONNX files, as users bring them."""

import numpy as np
import onnx


def write_model(path, text, opset=13, external=False, **weights):
    """`text` is a graph in ONNX's text syntax. Each keyword is the shape of a seeded initializer."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {text}')
    rng = np.random.default_rng(0)
    for name, shape in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.random(shape, np.float32), name))
    onnx.save(model, path, save_as_external_data=external, location="weights.bin", size_threshold=0)
    return path


def write_cnn(path, shape="N, 3, H, W", **keys):
    graph = f"g (float[{shape}] x) => (float[N, 8, ?, ?] y) {{ [first] c = Conv(x, w)  [last] y = Relu(c) }}"
    return write_model(path, graph, w=(8, 3, 3, 3), **keys)
