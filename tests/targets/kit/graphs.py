"""Small prepared graphs, and kits made from them."""

import numpy as np
import onnx
import onnx_ir as ir

from converters.graph.files import describe
from converters.graph.interface import BATCH, Input, Interface
from converters.settings.shapes import Span
from targets.kit.write import write_kit
from targets.platform import Platform
from targets.prepared import Prepared
from targets.settings.build import BuilderOptions, KitSettings

RTX = Platform(builder="rtx", tensorrt=None)

CNN = """
cnn (float[batch,3,8,8] image) => (float[batch,4] scores) {
    [conv] features = Conv <pads = [1,1,1,1]> (image, weight)
    [relu] active = Relu (features)
    [pool] pooled = GlobalAveragePool (active)
    [flat] scores = Flatten (pooled)
}"""

# Its intermediate tensors take 64 MiB of workspace.
SCATTER = """
scatter (float[1,64,256,256] x, int64[1,100,3] places, float[1,100,256] updates) => (float[1,64,256,256] y) {
    active = Relu (x)
    scattered = ScatterND (active, places, updates)
    soft = Softmax <axis = 1> (scattered)
    turned = Transpose <perm = [0,1,3,2]> (soft)
    y = MatMul (turned, scattered)
}"""


def classic(version, **fields):
    return Platform(builder="tensorrt", tensorrt=version, **fields)


def prepare(folder, text=CNN, batch=None, seed=0, picture=None, cache=None, opset=13, meant=None, **record):
    """Writes what PrepareTarget would. `picture` holds the first input's layout and preprocess."""
    folder.mkdir(parents=True)
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "custom": 1]>' + text)
    if "weight" in text:
        weight = np.random.default_rng(seed).normal(size=(4, 3, 3, 3)).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))
    onnx.save(model, folder / "model.onnx")
    graph = ir.from_proto(model).graph
    inputs = [dict(describe(value)) for value in graph.inputs]
    inputs[0] |= picture or {}
    Interface(
        framework="onnx",
        inputs=tuple(Input(**fields) for fields in inputs),
        outputs=tuple(map(describe, graph.outputs)),
        axes={BATCH: Span.model_validate(batch or ({"min": 1, "opt": 2, "max": 4} if BATCH in text else 1))},
        **meant or {},
    ).write_beside(folder / "model.onnx")
    if cache:
        (folder / "calibration.cache").write_text(cache)
    Prepared(**{"precision": "fp32", "typed": True} | record).write(folder / "prepared.json")
    return folder


def make_kit(folder, platform=RTX, builder=None, settings=None, **graph):
    graph.setdefault("typed", platform.strongly_typed)
    prepared = prepare(folder / "prepared", **graph)
    (folder / "kit").mkdir()
    options = BuilderOptions(**builder or {})
    write_kit(prepared, KitSettings(platform=platform, builder=options, **settings or {}), folder / "kit")
    return folder / "kit"
