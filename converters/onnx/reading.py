"""This module loads a user's ONNX file, and says what is wrong with a bad one."""

from pathlib import Path

import onnx_ir as ir
from google.protobuf.message import DecodeError

from converters.errors import EngineryError
from converters.frontends import wire
from converters.frontends.files import check_file, truncated
from converters.graph.files import load_graph
from converters.onnx.external import attach_external_data

_EXPORT_AGAIN = "Export the model again from its framework."
_IR_VERSION_TAG = 0x08


def read_model(path: Path) -> ir.Model:
    """The model, sorted, with its weights no longer listed among its inputs."""
    check_file(path)
    model = _parsed(path)
    if not model.graph.outputs or not len(model.graph):
        raise EngineryError(f"'{path.name}' holds no graph, or one with no outputs.", _EXPORT_AGAIN)
    if not model.opset_imports:
        raise truncated(path, "it ends before it names its opset")
    attach_external_data(model, path)
    _check_connections(model, path)
    model.graph.inputs[:] = [value for value in model.graph.inputs if not value.is_initializer()]
    # Before IR version 4, every weight had to be an input too.
    model.ir_version = max(model.ir_version, 4)
    for value in model.graph.inputs:
        if not isinstance(value.type, ir.TensorType) or value.dtype == ir.DataType.STRING:
            raise EngineryError(
                f"Input '{value.name}' is of type {value.type}; TensorRT takes only tensors of numbers.",
                "Export the model from the point where its data is numeric.",
            )
    return model


def _parsed(path: Path) -> ir.Model:
    try:
        return load_graph(path)
    except DecodeError as error:
        data = wire.mapped(path)
        try:
            list(wire.fields(data))
        except wire.Malformed as fault:
            if isinstance(fault, wire.Truncated) and data[0] == _IR_VERSION_TAG:
                raise truncated(path, str(fault)) from error
        raise EngineryError(
            f"'{path.name}' is not an ONNX model, or is damaged.",
            "If it is another framework's file, say so in source.framework. Otherwise copy it again.",
        ) from error
    except ir.serde.SerdeError as error:
        root: BaseException = error
        while root.__cause__:
            root = root.__cause__
        raise EngineryError(f"'{path.name}' is not a valid ONNX model: {root}", _EXPORT_AGAIN) from error


def _check_connections(model: ir.Model, path: Path) -> None:
    nodes = model.graph.all_nodes()
    needed = [(f"node '{node.name or node.op_type}'", value) for node in nodes for value in node.inputs]
    for reader, value in needed + [("its list of outputs", value) for value in model.graph.outputs]:
        if value and not (value.producer() or value.is_graph_input() or value.is_initializer()):
            raise EngineryError(
                f"In '{path.name}', {reader} needs the tensor '{value.name}', which nothing produces.",
                "An edit of the graph probably removed its node. " + _EXPORT_AGAIN,
            )
    try:
        model.graph.sort()
    except ValueError as error:
        raise EngineryError(f"The graph in '{path.name}' has a cycle.", _EXPORT_AGAIN) from error
