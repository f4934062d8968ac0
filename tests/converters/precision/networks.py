"""Small seeded networks, and the precision stages run on them."""

import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir

from converters.evaluate.runtime import Session
from converters.graph.editing import Builder
from converters.graph.files import describe, load_graph, save_graph
from converters.graph.interface import BATCH, Input, Interface
from converters.graph.shapes import infer_shapes
from converters.precision.apply import apply_plan
from converters.precision.calibrate import calibrate
from converters.precision.plan import plan_precision
from converters.precision.record import Plan
from converters.settings.precision import CalibrateSettings, PlanSettings, Scheme
from converters.settings.shapes import Span


class Net:
    """Every tensor takes the name that it is given. `x` is the input."""

    def __init__(self, shape=(3, 16, 16), batch=BATCH, opset=17):
        self.x = ir.val("x", ir.DataType.FLOAT, (batch, *shape))
        self.graph = ir.Graph([self.x], [], nodes=[], opset_imports={"": opset}, name="net")
        self.build, self.rng, self.layers = Builder(self.graph, "net"), np.random.default_rng(0), {}

    def op(self, name, op_type, *inputs, **attributes):
        result = self.build.op(op_type, *map(self._operand, inputs), **attributes)
        result.name = name
        self.layers[f"{name}_layer"] = name
        return result

    def conv(self, name, x, inputs, outputs, kernel=3, relu=True, scale=1.0, weights=None, **attributes):
        if weights is None:
            weights = self.rng.normal(size=(outputs, inputs, kernel, kernel)) * np.sqrt(2 / inputs) / kernel
        scale = np.reshape(scale, (-1, 1, 1, 1))
        bias = self.rng.normal(size=outputs) * 0.1 * scale.reshape(-1)
        result = self.op(name, "Conv", x, weights * scale, bias, pads=[kernel // 2] * 4, **attributes)
        return self.op(f"{name}_relu", "Relu", result) if relu else result

    def classify(self, x, channels, classes=10):
        flat = self.op("flat", "Flatten", self.op("pool", "GlobalAveragePool", x))
        return self.op("logits", "Gemm", flat, self.rng.normal(size=(classes, channels)), transB=1)

    def save(self, folder, *outputs, largest=4, functions=(), **input_fields):
        self.graph.outputs.extend(outputs)
        model = infer_shapes(ir.Model(self.graph, ir_version=8, functions=list(functions)))
        clean = Path(tempfile.mkdtemp(dir=folder)) / "clean.onnx"
        save_graph(model, clean)
        Interface(
            framework="onnx",
            inputs=(Input(**dict(describe(self.x)), **input_fields),),
            outputs=tuple(map(describe, outputs)),
            axes={BATCH: Span(max=largest)},
            layers=self.layers,
        ).write_beside(clean)
        return clean

    def _operand(self, item):
        if not isinstance(item, np.ndarray | float):
            return item
        tensor = ir.tensor(np.asarray(item, np.float32), name=self.build.name("constant"))
        value = ir.val(tensor.name, tensor.dtype, tensor.shape, const_value=tensor)
        self.graph.register_initializer(value)
        return value


def residual(folder, largest=4, **options):
    """A stem, a block with a shortcut, a 1×1 layer and a classifier."""
    net = Net(**options)
    stem = net.op("stem_pool", "MaxPool", net.conv("stem", net.x, 3, 16), kernel_shape=[2, 2], strides=[2, 2])
    branch = net.conv("second", net.conv("first", stem, 16, 16), 16, 16, relu=False)
    joined = net.op("joined_relu", "Relu", net.op("joined", "Add", branch, stem))
    return net.save(folder, net.classify(net.conv("last", joined, 16, 32, kernel=1), 32), largest=largest)


def inputs(count=40, shape=(3, 16, 16), seed=1):
    """Noise around a level that differs from sample to sample and from channel to channel."""
    rng = np.random.default_rng(seed)
    levels = rng.normal(size=(count, shape[0], *(1,) * (len(shape) - 1)))
    return (levels + 0.5 * rng.normal(size=(count, *shape))).astype(np.float32)


def saved(folder, values):
    path = Path(tempfile.mkdtemp(dir=folder)) / "data.npy"
    np.save(path, values)
    return path


def calibrated(clean, data, hold_out=True):
    out = Path(tempfile.mkdtemp(dir=clean.parent))
    return out, calibrate(clean, CalibrateSettings(calibration={"data": data}, hold_out=hold_out), out)


class Planned:
    """Calibrates and plans. `form` is an INT8 form or a float; other keywords are keys of `calibration`."""

    def __init__(self, clean, data, form="qdq", accuracy=None, validation=None, scheme=None, **calibration):
        self.clean, self.interface = clean, Interface.beside(clean)
        self.folder = Path(tempfile.mkdtemp(dir=clean.parent))
        settings = PlanSettings(
            calibration={"data": data, **calibration},
            accuracy=accuracy or {},
            validation=validation and {"data": validation},
        )
        kind = {"precision": form} if form.startswith("fp") else {"precision": "int8", "form": form}
        scheme = Scheme(**kind | (scheme or {}))
        hold_out = validation in (None, data)
        statistics = calibrated(clean, data, hold_out)[0] if data and form != "fp32" else None
        self.findings = plan_precision(clean, statistics, settings, scheme, self.folder)
        self.plan, self.facts = None if form == "fp32" else Plan.load(self.folder), self.findings.facts
        self.check = next((check for check in self.findings.checks if check.name == "accuracy"), None)

    def applied(self, typed=True):
        """The graph's file, the graph, and the builder's constraints."""
        model = load_graph(self.clean)
        constraints = apply_plan(model, self.plan, typed=typed)
        save_graph(model, self.folder / "model.onnx")
        return self.folder / "model.onnx", model, constraints


def run(graph, values, *names):
    """The first output, or the named tensors."""
    model = infer_shapes(load_graph(graph) if isinstance(graph, Path) else graph.clone())
    if names:
        tensors = ir.convenience.create_value_mapping(model.graph)
        model.graph.outputs.clear()
        model.graph.outputs.extend(tensors[name] for name in names)
    outputs = Session(model, optimize=False).run({model.graph.inputs[0].name: values})
    return outputs if names else next(iter(outputs.values()))
