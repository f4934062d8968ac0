"""A face and person detector as a batch-1 export leaves it: six outputs, none with a batch axis."""

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder
from converters.graph.files import save_graph

OUTPUTS = ("face_scores", "face_boxes", "face_rows", "person_scores", "person_boxes", "person_rows")
STRIDES = (8, 16, 32)


def write_case_c(path, height=372, width=640, selects=False):
    """Writes the model, whose input is `input`, and returns the path.

    At the default size it has 9920 anchors, and each kind of object has outputs [9920, 2], [-1, 5] and
    [-1, 15]. With `selects`, the last two hold only the rows whose score passes a threshold.
    """
    rng = np.random.default_rng(0)
    image = ir.val("input", ir.DataType.FLOAT, [1, 3, height, width])
    graph = ir.Graph([image], [], nodes=[], opset_imports={"": 11}, name="case_c")
    build = Builder(graph, "net")

    def conv(value, inputs, outputs, stride=1):
        weights = rng.normal(0, (2 / (9 * inputs)) ** 0.5, (outputs, inputs, 3, 3)).astype(np.float32)
        return build.op("Conv", value, weights, kernel_shape=[3, 3], pads=[1] * 4, strides=[stride] * 2)

    maps = [build.op("Relu", conv(image, 3, 8, 2))]
    for _ in range(4):
        maps.append(build.op("Relu", conv(maps[-1], 8, 8, 2)))
    anchors = 2 * sum(-(-height // stride) * -(-width // stride) for stride in STRIDES)

    def head(columns):
        levels = [build.op("Transpose", conv(level, 8, 2 * columns), perm=[0, 2, 3, 1]) for level in maps[2:]]
        joined = build.op(
            "Concat", *(build.op("Reshape", level, [1, -1, columns]) for level in levels), axis=1
        )
        return build.op("Reshape", joined, [anchors, columns])

    for _ in ("face", "person"):
        scores = build.op("Softmax", head(2), axis=1)
        confidence = build.slice(scores, 1, 1, 2)
        priors = rng.random((anchors, 4), np.float32)
        boxes = build.op("Concat", build.op("Add", build.op("Mul", head(4), 0.1), priors), confidence, axis=1)
        tables = [boxes, build.op("Concat", boxes, head(10), axis=1)]
        if selects:
            chosen = build.op("NonZero", build.op("Greater", build.op("Reshape", confidence, [-1]), 0.55))
            tables = [build.op("GatherND", table, build.op("Transpose", chosen)) for table in tables]
        graph.outputs.extend(
            [scores, build.op("Reshape", tables[0], [-1, 5]), build.op("Reshape", tables[1], [-1, 15])]
        )
    for value, name, shape in zip(
        graph.outputs, OUTPUTS, [[anchors, 2], [None, 5], [None, 15]] * 2, strict=True
    ):
        value.name, value.dtype, value.shape = name, ir.DataType.FLOAT, ir.Shape(shape)
    save_graph(ir.Model(graph, ir_version=6), path)
    return path
