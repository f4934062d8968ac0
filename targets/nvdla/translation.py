"""A graph is turned into those Caffe layers that NVDLA's compiler reads as Caffe does, and runs in INT8.

Its parser passes over what it lacks: `negative_slope`, Eltwise's `coeff` and third bottom, every `axis`,
`transpose` and shared weights. So the layers are written from the graph, and never copied from a prototxt.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from converters.errors import EngineryError, Unsupported, first_few
from converters.graph.editing import constant_of, input_of, integers, required, unique_name
from converters.graph.names import name_of
from converters.graph.operators import CONVOLUTIONS, MATRIX_PRODUCTS, RESHAPES, op
from converters.graph.structure import sole_reader
from targets.nvdla.network import Blob, Layer, Shape

_ATOM = 32
"""Channels lie in memory in groups of this many; nv_small's groups of 8 divide it."""
_LARGEST_POOL, _LARGEST_DECONVOLUTION_STRIDE = 8, 32
_RESHAPES = RESHAPES - {"Transpose"}
_OUTPUT_AXES = {"Convolution": 0, "Deconvolution": 1, "InnerProduct": 0, "Scale": 0}
_WHY_NOT = {
    "LeakyRelu": "its compiler ignores a ReLU's negative_slope",
    "PRelu": "its compiler has no PReLU",
    **{kind: f"its compiler has no {kind} in INT8" for kind in ("Sigmoid", "Tanh", "LRN", "Max", "Min")},
}


def _require(condition: object, why: str) -> None:
    if not condition:
        raise Unsupported(why)


def translate(graph: ir.Graph, shapes: Mapping[str, Shape], names: Mapping[str, str]) -> list[Layer]:
    """`shapes` has each tensor's without the batch; `names` has the source layer of some tensors."""
    translation, problems = _Translation(graph, shapes, names), {}
    for node in translation.needed():
        try:
            translation.add(node)
        except Unsupported as unfit:
            problems[names.get(name_of(node.outputs[0])) or node.name] = f"({op(node)}): {unfit}"
            for value in node.outputs:
                translation.blobs[value] = translation.blob(value)
    read = {bottom.name for layer in translation.layers for bottom in layer.bottoms}
    for value in graph.outputs:
        if value not in translation.blobs or translation.blobs[value].name in read:
            problems[value.name] = "(an output): its compiler gives only results that no layer reads"
    if problems:
        listed = first_few((f"'{name}' {problem}" for name, problem in problems.items()), 8, "\n  ")
        raise EngineryError(
            f"NVDLA cannot run this network:\n  {listed}",
            "End the network before these layers with `outputs` and run the rest on the CPU, or retrain it "
            "without them. Don't just delete them: that changes the network.",
        )
    return translation.layers


def _as_cube(shape: Shape) -> Shape:
    return (*shape, 1, 1, 1)[:3]


def _window(kernel: Iterable[int], stride: Iterable[int], pad: Iterable[int] = (0, 0)) -> str:
    """The parser reads a list of two sizes as width and height, where Caffe reads height and width."""
    sizes = {"kernel": kernel, "stride": stride, "pad": pad}
    return " ".join(f"{key}_h: {height} {key}_w: {width}" for key, (height, width) in sizes.items())


def _convolution(outputs: int, window: str) -> str:
    """Always with a bias: the compiler fails on a convolution that has none and several readers."""
    return f"convolution_param {{ num_output: {outputs} {window} }}"


def _ungrouped(kernels: np.ndarray, groups: int) -> np.ndarray:
    """The compiler has no groups in INT8, so each kernel gets zeros for the other groups' channels."""
    rows, columns = len(kernels) // groups, kernels.shape[1]
    dense = np.zeros((len(kernels), columns * groups, *kernels.shape[2:]), np.float32)
    for group, block in enumerate(np.split(kernels, groups)):
        dense[group * rows : (group + 1) * rows, group * columns : (group + 1) * columns] = block
    return dense


class _Translation:
    """A translation collects the layers, and knows the blob that holds each tensor."""

    def __init__(self, graph: ir.Graph, shapes: Mapping[str, Shape], names: Mapping[str, str]) -> None:
        self.graph, self.shapes, self.names = graph, shapes, names
        self.layers: list[Layer] = []
        self.blobs = {value: self.blob(value) for value in graph.inputs}
        self.taken = {*shapes, *names.values()}
        self.layer_names = {blob.name for blob in self.blobs.values()}
        self.joins = Counter(value for node in graph if op(node) == "Concat" for value in node.inputs)
        for value, blob in self.blobs.items():
            if value.dtype != ir.DataType.FLOAT or len(shapes.get(blob.name, ())) not in (1, 3):
                raise EngineryError(
                    f"NVDLA takes float pictures or vectors, but the input '{blob.name}' is {value.dtype} of "
                    f"shape {value.shape}.",
                    f"If it is a picture, set inputs.{blob.name}: {{dtype: float32, layout: nchw}}.",
                )
            dims = " ".join(f"dim: {size}" for size in (1, *blob.shape))
            self.layers.append(Layer(blob.name, "Input", (), blob, f"input_param {{ shape {{ {dims} }} }}"))

    def needed(self) -> list[ir.Node]:
        """Without the nodes that only compute a Reshape's sizes."""
        wanted: set[ir.Value | None] = set(self.graph.outputs)
        nodes = []
        for node in reversed(self.graph):
            if wanted.intersection(node.outputs) and op(node) != "Constant":
                nodes.append(node)
                wanted.update(node.inputs[:1] if op(node) in _RESHAPES else node.inputs)
        return nodes[::-1]

    def blob(self, value: ir.Value) -> Blob:
        return Blob(name_of(value), _as_cube(self.shapes.get(name_of(value), ())), name_of(value))

    def add(self, node: ir.Node) -> None:
        kind = op(node)
        _require(kind in _RESHAPES or kind in _WRITERS, _WHY_NOT.get(kind, "its compiler has no such layer"))
        _require(name_of(node.outputs[0]) in self.shapes, "it mixes the samples of a batch")
        if kind in _RESHAPES:
            self.blobs[node.outputs[0]] = self.bottom(required(node), any_shape=True)
        else:
            _WRITERS[kind](self, node)

    def bottom(self, value: ir.Value | None, any_shape: bool = False) -> Blob:
        _require(value in self.blobs, "it reads a constant")
        assert value is not None
        blob, shape = self.blobs[value], self.shapes.get(name_of(value), ())
        is_as_stored = len(shape) <= 3 and blob.shape == _as_cube(shape)
        _require(any_shape or is_as_stored, "it reads a reshaped tensor, and the compiler has no Reshape")
        return blob

    def weights(self, node: ir.Node, index: int) -> np.ndarray:
        array = constant_of(input_of(node, index))
        _require(array is not None, "its weights are computed")
        return np.asarray(array, np.float32)

    def emit(
        self, node: ir.Node, kind: str, bottoms: Sequence[Blob], settings: str = "", *weights: np.ndarray
    ) -> None:
        top = self.blobs[node.outputs[0]] = self.blob(node.outputs[0])
        known = self.names.get(top.tensor)
        name = unique_name(known, self.layer_names) if known else self.fresh(node.name or kind)
        self.layers.append(Layer(name, kind, bottoms, top, settings, weights))

    def fresh(self, wanted: str) -> str:
        return unique_name(f"nvdla/{wanted}", self.taken)

    def leading_pads(self, node: ir.Node, reach: Sequence[int], stride: Sequence[int]) -> Sequence[int]:
        mode = node.attributes.get_string("auto_pad", "NOTSET")
        if not mode.startswith("SAME"):
            return node.attributes.get_ints("pads", (0, 0))[:2]
        sides = self.blob(required(node)).shape[1:], self.blob(node.outputs[0]).shape[1:]
        return [
            (max((count - 1) * step + span - size, 0) + (mode == "SAME_LOWER")) // 2
            for size, count, span, step in zip(*sides, reach, stride, strict=True)
        ]

    def convolution(self, node: ir.Node) -> None:
        x, kernels, attributes = self.bottom(node.inputs[0]), self.weights(node, 1), node.attributes
        _require(kernels.ndim == 4, "it is not 2-D")
        kernel, top = np.array(kernels.shape[2:]), self.blob(node.outputs[0])
        stride, dilation = (np.array(attributes.get_ints(key, (1, 1))) for key in ("strides", "dilations"))
        size, reach = np.array(x.shape[1:]), dilation * (kernel - 1) + 1
        _require(dilation[0] == dilation[1], "its dilations differ")
        if op(node) == "Conv":
            kind, pad = "Convolution", np.array(self.leading_pads(node, list(reach), list(stride)))
            _require((pad < reach).all(), "it pads by a whole kernel")
            is_even = tuple((size + 2 * pad - reach) // stride + 1) == top.shape[1:]
            _require(is_even, "it pads one side more than the other")
        else:
            kind, pad = "Deconvolution", np.array(attributes.get_ints("pads", (0, 0))[:2])
            is_plain = not pad.any() and tuple((size - 1) * stride + kernel) == top.shape[1:]
            _require(is_plain, "its compiler has no deconvolution with padding or dilation")
            _require(stride.max() <= _LARGEST_DECONVOLUTION_STRIDE, "its stride is above 32")
        bias = self.weights(node, 2) if input_of(node, 2) else np.zeros(top.shape[0])
        settings = _convolution(top.shape[0], f"{_window(kernel, stride, pad)} dilation: {dilation[0]}")
        self.emit(node, kind, [x], settings, _ungrouped(kernels, attributes.get_int("group", 1)), bias)

    def inner_product(self, node: ir.Node) -> None:
        x, matrix, attributes = self.bottom(node.inputs[0], True), self.weights(node, 1), node.attributes
        is_plain = len(self.shapes[name_of(node.outputs[0])]) == 1 and not attributes.get_int("transA", 0)
        _require(is_plain and matrix.ndim == 2, "the compiler multiplies only a whole sample by a matrix")
        matrix = (matrix if attributes.get_int("transB", 0) else matrix.T) * attributes.get_float("alpha", 1)
        bias = self.weights(node, 2) * attributes.get_float("beta", 1) if input_of(node, 2) else np.zeros(1)
        settings = f"inner_product_param {{ num_output: {len(matrix)} }}"
        self.emit(node, "InnerProduct", [x], settings, matrix, np.resize(bias, len(matrix)))

    def scale(self, node: ir.Node, x: Blob, factor: np.ndarray | float, shift: np.ndarray | float) -> None:
        """Folded into the layer before it where it can be: the compiler overruns a buffer in doing so."""
        factor, shift = (np.resize(values, x.shape[0]) for values in (factor, shift))
        value = next(value for value in node.inputs if value in self.blobs)
        before = next(layer for layer in self.layers if layer.top == x)
        is_private = value is not None and sole_reader(value) is node and name_of(value) == x.name
        if not is_private or before.type not in _OUTPUT_AXES:
            return self.emit(node, "Scale", [x], "scale_param { bias_term: true }", factor, shift)
        weights, bias = before.weights
        axis = _OUTPUT_AXES[before.type]
        weights = weights * factor.reshape(-1, *[1] * (weights.ndim - 1 - axis))
        self.layers.remove(before)
        return self.emit(node, before.type, before.bottoms, before.settings, weights, bias * factor + shift)

    def batch_norm(self, node: ir.Node) -> None:
        gain, shift, mean, variance = (self.weights(node, index) for index in range(1, 5))
        factor = gain / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        self.scale(node, self.bottom(node.inputs[0]), factor, shift - mean * factor)

    def arithmetic(self, node: ir.Node) -> None:
        kind, result = op(node), self.shapes[name_of(node.outputs[0])]
        live = [index for index, value in enumerate(node.inputs) if value in self.blobs]
        bottoms = [self.bottom(node.inputs[index]) for index in live]
        _require(bottoms and all(x.shape == _as_cube(result) for x in bottoms), "it broadcasts a tensor")
        if len(bottoms) == 2:
            _require(kind == "Add", "in INT8 its compiler can only add two tensors")
            if bottoms[0] == bottoms[1]:
                return self.scale(node, bottoms[0], 2, 0)
            return self.emit(node, "Eltwise", bottoms, "eltwise_param { operation: SUM }")
        constant, is_first = self.weights(node, 1 - live[0]), live == [0]
        spread = (1,) * (len(result) + 1 - constant.ndim) + constant.shape
        _require(len(spread) > 1 and constant.size == spread[1], "its constant varies within a channel")
        _require(kind != "Div" or is_first, "it divides by a tensor")
        if kind in ("Mul", "Div"):
            return self.scale(node, bottoms[0], constant if kind == "Mul" else 1 / constant, 0)
        factor, sign = (1, 1) if kind == "Add" else (1, -1) if is_first else (-1, 1)
        return self.scale(node, bottoms[0], factor, sign * constant)

    def relu(self, node: ir.Node) -> None:
        self.emit(node, "ReLU", [self.bottom(node.inputs[0])])

    def softmax(self, node: ir.Node) -> None:
        x, shape = self.bottom(node.inputs[0]), self.shapes[name_of(node.outputs[0])]
        axis = node.attributes.get_int("axis", -1 if self.graph.opset_imports[""] >= 13 else 1)
        is_plain = x.shape[1:] == (1, 1) and axis % (len(shape) + 1) == 1
        _require(is_plain, "its runtime takes the softmax of only one vector of channels")
        self.emit(node, "Softmax", [x])

    def pooling(self, node: ir.Node) -> None:
        x, top, attributes = self.bottom(node.inputs[0]), self.blob(node.outputs[0]), node.attributes
        _require(len(self.shapes[name_of(required(node))]) == 3, "it is not 2-D")
        _require(set(attributes.get_ints("dilations", (1,))) == {1}, "it is dilated")
        _require(not any(value.uses() for value in node.outputs[1:]), "it gives indices")
        if op(node) == "ReduceMean":
            axes = integers(node, "axes", 1) or ()
            _require(sorted(axis % 4 for axis in axes) == [2, 3], "it is no mean over height and width")
        size, counts = np.array(x.shape[1:]), np.array(top.shape[1:])
        kernel = np.array(attributes.get_ints("kernel_shape", x.shape[1:]))
        stride = np.array(attributes.get_ints("strides", (1, 1)))
        pad = np.array(self.leading_pads(node, list(kernel), list(stride)))
        _require(max(*kernel, *stride) <= _LARGEST_POOL, "its hardware pools by windows and strides up to 8")
        _require((pad < kernel).all(), "it pads by a whole kernel")
        is_max, room = "Max" in op(node), size + 2 * pad - kernel
        if not is_max:
            counted = attributes.get_int("count_include_pad", 0)
            asked = attributes.get_ints("pads", [*pad, *pad])
            overhang = (counts - 1) * stride + kernel - size - pad
            is_whole = (overhang <= np.array(asked[2:]) * counted).all() and (counted or not pad.any())
            _require(is_whole, "its hardware divides every window by the whole kernel, even past the edge")
        up = -(-room // stride)
        up -= pad.any() & (up * stride >= size + pad)
        rounds_up = (up + 1 == counts).all()
        _require(rounds_up or (room // stride + 1 == counts).all(), "it pads one side more than the other")
        method, window = "MAX" if is_max else "AVE", _window(kernel, stride if rounds_up else (1, 1), pad)
        settings = f"pooling_param {{ pool: {method} {window} }}"
        if rounds_up:
            return self.emit(node, "Pooling", [x], settings)
        # The compiler's pooling always rounds up, even with `torch_pooling`. Its convolution rounds down.
        name = self.fresh(f"{top.name}/unstrided")
        dense = Blob(name, (x.shape[0], *map(int, room + 1)), top.tensor)
        self.layers.append(Layer(name, "Pooling", [x], dense, settings))
        settings, kernels = _picking(dense, range(x.shape[0]), stride)
        return self.emit(node, "Convolution", [dense], settings, *kernels)

    def concat(self, node: ir.Node) -> None:
        """The compiler moves nothing: each bottom is written into the top, from the next whole atom on."""
        top, rank = self.blob(node.outputs[0]), len(self.shapes[name_of(node.outputs[0])]) + 1
        _require(node.attributes.get_int("axis", 1) % rank == 1, "its compiler joins only channels")
        placed = {layer.top for layer in self.layers if layer.type in ("Input", "Concat")}
        bottoms: list[Blob] = []
        kept: list[int] = []
        for number, value in enumerate(node.inputs, 1):
            x, start = self.bottom(value), sum(bottom.shape[0] for bottom in bottoms)
            filling = -x.shape[0] % _ATOM if number < len(node.inputs) else 0
            kept += range(start, start + x.shape[0])
            if filling or x in placed or self.joins[value] > 1:
                name, channels = self.fresh(f"{x.name}/copy"), [*range(x.shape[0]), *[0] * filling]
                copy = Blob(name, (len(channels), *x.shape[1:]), top.tensor)
                self.layers.append(Layer(name, "Convolution", [x], copy, *_picking(x, channels)))
                x = copy
            bottoms.append(x)
        if kept[-1] < top.shape[0]:
            return self.emit(node, "Concat", bottoms)
        name = self.fresh(f"{top.name}/aligned")
        joined = Blob(name, (kept[-1] + 1, *top.shape[1:]), top.tensor)
        self.layers.append(Layer(name, "Concat", bottoms, joined))
        settings, kernels = _picking(joined, kept)
        return self.emit(node, "Convolution", [joined], settings, *kernels)


def _picking(
    x: Blob, channels: Sequence[int], stride: Iterable[int] = (1, 1)
) -> tuple[str, list[np.ndarray]]:
    """The settings and weights of a convolution that copies these channels."""
    kernels = np.eye(x.shape[0], dtype=np.float32)[list(channels), :, None, None]
    return _convolution(len(channels), _window((1, 1), stride)), [kernels, np.zeros(len(channels))]


_POOLS = ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "ReduceMean")
_WRITERS = {
    **dict.fromkeys(CONVOLUTIONS, _Translation.convolution),
    **dict.fromkeys(MATRIX_PRODUCTS, _Translation.inner_product),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), _Translation.arithmetic),
    **dict.fromkeys(_POOLS, _Translation.pooling),
    "BatchNormalization": _Translation.batch_norm,
    "Relu": _Translation.relu,
    "Softmax": _Translation.softmax,
    "Concat": _Translation.concat,
}
