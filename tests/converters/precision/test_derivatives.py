"""Each rule's gradient is held against a finite difference of ONNX Runtime's own results."""

import numpy as np
import onnx_ir as ir
import pytest

from converters.evaluate.runtime import Session
from converters.graph.editing import Builder
from converters.precision.sensitivity.derivatives import Call, gradient_of, values_read

RNG = np.random.default_rng(0)
SEEDED = np.random.default_rng(1).bit_generator.state


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


class Live(tuple):
    """The shape of an input that is fed, and so has a gradient."""


MAP, ROWS = Live((2, 4, 7, 6)), Live((2, 5, 6))
POSITIVE = ("Sqrt", "Log", "Reciprocal", "Pow")
UNARY = "Relu Sigmoid Tanh HardSigmoid HardSwish LeakyRelu Elu Erf Softplus Exp Abs Neg Sqrt Log Reciprocal"
CASES = [
    *((name, [MAP], {}) for name in (*UNARY.split(), "GlobalAveragePool", "GlobalMaxPool", "Flatten")),
    *((name, [MAP, Live((4, 1, 1))], {}) for name in ("Add", "Sub", "Mul", "Max", "Min")),
    *((name, [ROWS], {"axis": 1}) for name in ("Softmax", "LogSoftmax")),
    *((f"Reduce{name}", [MAP, [1, -1]], {"keepdims": 0}) for name in ("Mean", "Sum", "Max", "L2")),
    ("Mul", [normal(6), ROWS], {}),
    ("Div", [ROWS, np.float32(3)], {}),
    ("Pow", [ROWS, np.float32(3)], {}),
    ("Clip", [MAP, np.float32(0), np.float32(1)], {}),
    ("PRelu", [MAP, normal(4, 1, 1)], {}),
    ("Where", [normal(5, 6) > 0, ROWS, Live((6,))], {}),
    ("Conv", [MAP, normal(6, 4, 1, 1)], {}),
    ("Conv", [MAP, normal(6, 4, 1, 1)], {"pads": [1, 0, 0, 1], "strides": [2, 2]}),
    ("Conv", [MAP, normal(6, 2, 3, 2)], {"group": 2, "pads": [2, 0, 1, 1], "dilations": [2, 1]}),
    ("Conv", [MAP, normal(4, 1, 5, 5)], {"group": 4, "pads": [2] * 4, "strides": [2, 3]}),
    ("Conv", [MAP, normal(8, 1, 3, 3)], {"group": 4, "auto_pad": "SAME_UPPER", "strides": [2, 2]}),
    ("Conv", [ROWS, normal(3, 5, 3)], {}),
    ("ConvTranspose", [MAP, normal(4, 3, 3, 3)], {"strides": [2, 2], "pads": [1] * 4, "group": 2}),
    ("MaxPool", [MAP], {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [2, 2]}),
    ("AveragePool", [MAP], {"kernel_shape": [2, 3], "strides": [2, 2]}),
    ("MatMul", [ROWS, normal(6, 3)], {}),
    ("MatMul", [ROWS, Live((2, 6, 4))], {}),
    ("Gemm", [Live((5, 6)), normal(3, 6), Live((3,))], {"transB": 1, "alpha": 2.0}),
    ("LayerNormalization", [ROWS, normal(6)], {}),
    ("InstanceNormalization", [MAP, normal(4), normal(4)], {}),
    ("BatchNormalization", [MAP, normal(4), normal(4), normal(4), np.abs(normal(4))], {}),
    ("Transpose", [MAP], {"perm": [0, 2, 3, 1]}),
    ("Concat", [ROWS, normal(2, 1, 6), Live((2, 3, 6))], {"axis": -2}),
    ("Split", [MAP, [1, 3]], {"axis": 1, "outputs": 2}),
    ("Slice", [MAP, [1, -1], [2**40, 0], [2, 3], [2, -2]], {}),
    ("Pad", [ROWS, [0, 1, 2, 0, 0, 1]], {}),
    ("Gather", [ROWS, [1, 1, -1]], {"axis": 1}),
    ("GatherElements", [ROWS, RNG.integers(0, 5, (2, 3, 6))], {"axis": 1}),
    ("TopK", [ROWS, [2]], {"outputs": 2}),
    ("Resize", [MAP, None, [1.0, 1.0, 2.0, 2.0]], {}),
]


def call_of(op_type, operands, attributes):
    """The call with only the values that its rule asks for, and the function that it differentiates."""
    fed, RNG.bit_generator.state = {}, SEEDED  # the same values in any order of the tests
    graph = ir.Graph([], [], nodes=[], opset_imports={"": 18}, name="one")
    for index, shape in enumerate(operands):
        if isinstance(shape, Live):
            graph.inputs.append(ir.val(f"x{index}", ir.DataType.FLOAT, shape))
            fed[index] = np.abs(normal(*shape)) + 0.5 if op_type in POSITIVE else 2 * normal(*shape)
    live = dict(zip(fed, graph.inputs, strict=True))
    node = Builder(graph, "one").node(
        op_type, *(live.get(*each) for each in enumerate(operands)), **attributes
    )
    graph.outputs.extend(node.outputs)
    session = Session(ir.Model(graph, ir_version=8))

    def results(values):
        return list(session.run({f"x{index}": each for index, each in values.items()}).values())

    tensors = dict(zip((*live.values(), *node.outputs), (*fed.values(), *results(fed)), strict=True))
    read = values_read(node, set(live.values()))
    hollow = {value: each if value in read else np.zeros_like(each) for value, each in tensors.items()}
    gradients = [normal(*tensors[node.outputs[0]].shape), *[None] * (len(node.outputs) - 1)]
    return Call(node, hollow, gradients), fed, lambda values: results(values)[0].astype(np.float64)


@pytest.mark.parametrize(("op_type", "operands", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_a_rule_gives_the_slope_in_any_direction(op_type, operands, attributes):
    call, fed, result = call_of(op_type, operands, attributes)
    for index, values in fed.items():
        gradient, step = gradient_of(call, index), 2e-4 * normal(*values.shape)
        change = result(fed | {index: values + step}) - result(fed | {index: values - step})
        assert gradient.shape == values.shape and gradient.dtype == np.float32
        scale = np.linalg.norm(gradient * step)
        assert scale > 0 and abs((change * call.g).sum() / 2 - (gradient * step).sum()) < 0.05 * scale


def test_an_operator_without_a_rule_passes_the_energy_on():
    call, _, _ = call_of("SpaceToDepth", [Live((1, 2, 4, 4))], {"blocksize": 2})
    assert np.square(gradient_of(call, 0)).sum() == pytest.approx(np.square(call.g).sum(), rel=1e-4)
