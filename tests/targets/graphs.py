"""Small graphs from ONNX's text form, and platforms by name."""

import numpy as np
import onnx
import onnx_ir as ir

from converters.graph.files import describe, save_graph
from converters.graph.interface import BATCH, Input, Interface
from converters.settings.shapes import Span
from targets.catalogue.lookup import resolve_platform
from targets.prepare import prepare_target
from targets.settings.graph import PlatformChoice, PrepareSettings


def platform(tensorrt=None, **names):
    return resolve_platform(PlatformChoice(tensorrt=tensorrt, **names))


def graph(text, opset=13, **weights):
    """`text` is `(inputs) => (outputs) <constants> { nodes }`. A weight is an array, or a shape to fill."""
    domains = "".join(f', "{name}" : 1' for name in ("com.microsoft", "local") if f"{name}." in text)
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}{domains}]> graph {text}')
    rng = np.random.default_rng(0)
    for name, given in weights.items():
        array = rng.uniform(-1, 1, given).astype(np.float32) if isinstance(given, tuple) else given
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return ir.from_proto(proto)


def saved(model, path, batch=2, **axes):
    """Writes the graph with an interface beside it, as a clean graph has."""
    save_graph(model, path)
    Interface(
        framework="onnx",
        inputs=tuple(Input(**dict(describe(value))) for value in model.graph.inputs),
        outputs=tuple(describe(value) for value in model.graph.outputs),
        axes={BATCH: Span(min=1, max=batch), **axes},
    ).write_beside(path)
    return path


def prepared(folder, model, tensorrt, axes=None, **settings):
    """Runs PrepareTarget in FP32. Returns the clean graph, the stage's folder and its findings."""
    out = folder / "out"
    out.mkdir(parents=True)
    clean = saved(model, folder / "clean.onnx", **(axes or {}))
    return (
        clean,
        out,
        prepare_target(clean, None, PrepareSettings(platform=platform(tensorrt), **settings), out),
    )
