"""This module takes the head off a clean graph, for a program that decodes the raw outputs itself."""

from pathlib import Path

import onnx_ir as ir

from converters.graph.cutting import with_outputs
from converters.graph.files import ir_dtype, load_graph, refreshed, save_graph
from converters.graph.interface import Interface


def without_head(clean: Path, folder: Path) -> Path:
    """The file of a graph that gives the model's own outputs. It is written into `folder` if need be."""
    interface = Interface.beside(clean)
    if not (raw := interface.raw) or [each.name for each in raw.outputs] == interface.output_names:
        return clean
    model = with_outputs(load_graph(clean), (each.name for each in raw.outputs))
    called = {node.op_identifier() for node in model.graph.all_nodes()}
    for name in [name for name in model.functions if name not in called]:
        del model.functions[name]
        model.opset_imports.pop(name[0], None)
    for value, output in zip(model.graph.outputs, raw.outputs, strict=True):
        value.dtype, value.shape = ir_dtype(output.dtype), ir.Shape(output.shape)
    save_graph(model, cut := folder / clean.name)
    changes: dict[str, object] = {"task": "raw", "meanings": {}, "padding": raw.padding, "raw": None}
    refreshed(interface, model).model_copy(update=changes).write_beside(cut)
    return cut
