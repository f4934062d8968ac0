"""This module spells out operations that tf2onnx lacks, such as the Erfc of an exact GELU."""

from __future__ import annotations

from typing import Any

import numpy as np
from tf2onnx import utils
from tf2onnx.handler import tf_op


@tf_op(["Erfc", "Expm1", "Log1p"])
class SpeltOut:
    """tf2onnx finds a handler by its decorator, and the method by the lowest opset in its name."""

    @classmethod
    def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
        x, dtype = node.input[0], graph.get_dtype(node.output[0])
        one = graph.make_const(
            utils.make_name("one"), np.array(1, utils.map_onnx_to_numpy_type(dtype))
        ).output[0]

        def op(kind: str, *inputs: str) -> str:
            return str(graph.make_node(kind, list(inputs), op_name_scope=node.name).output[0])

        if node.type == "Erfc":
            kind, inputs = "Sub", [one, op("Erf", x)]
        elif node.type == "Expm1":
            kind, inputs = "Sub", [op("Exp", x), one]
        else:
            kind, inputs = "Log", [op("Add", x, one)]
        node.type = kind
        graph.replace_inputs(node, inputs)
