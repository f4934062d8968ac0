"""Tells later stages which outputs hold selected rows, so that they can compare those as sets."""

import math
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from converters.cleanup.padding.padder import Padder, Shape
from converters.cleanup.padding.sizes import Dim, Size, room
from converters.cleanup.structure import downstream
from converters.interface import Rows

_FILLING = {"Pad", "Concat", "Slice", "TopK"}


def counted_rows(count: str, size: Dim, shapes: Mapping[str, Shape]) -> Rows:
    """An output with rows along two axes is no list, and is left out."""
    lists = {
        name: _around(shape, shape.index(size))
        for name, shape in shapes.items()
        if [dim for dim in shape if isinstance(dim, Size)] == [size]
    }
    return Rows(count=count, outputs=lists)


def self_padded_rows(pad: Padder, source: ir.Graph) -> Iterator[Rows]:
    """The outputs that the model itself fills to a fixed number of rows. `source` is the graph before."""
    ends = {value.name: value for value in pad.model.graph.outputs if value not in pad.shapes}
    sizes = {name: pad.numbers[value] for name, value in ends.items() if value in pad.numbers}
    for length, filled in _filled(pad, source).items():
        names = [value.name for value in downstream(source, filled) if value.is_graph_output()]
        shapes = {name or "": pad.shape(ends[name]) for name in list(ends) if name in names}
        lists = {
            name: _around(shape, shape.index(length)) for name, shape in shapes.items() if length in shape
        }
        counts = [name for name, dims in sizes.items() if dims.size == 1 and room(dims.item()) == length]
        if lists and length > 1:
            ends = {name: value for name, value in ends.items() if name not in lists}
            yield Rows(count=counts[0] if len(counts) == 1 else None, outputs=lists)


def _filled(pad: Padder, source: ir.Graph) -> dict[int, list[ir.Value]]:
    """By their number of rows, the tensors in which it stops depending on the image."""
    padded = {value.name: shape for value, shape in pad.shapes.items()}
    now = {value.name: value for node in pad.model.graph for value in node.outputs}
    filled: dict[int, list[ir.Value]] = {}
    for node in reversed(source):
        result = node.outputs[0].name
        if node.op_type not in _FILLING or result in padded or result not in now:
            continue
        for shape in (padded[value.name] for value in node.inputs if value and value.name in padded):
            axis = next(axis for axis, dim in enumerate(shape) if isinstance(dim, Size))
            filled.setdefault(room(pad.shape(now[result])[axis]), []).extend(node.outputs)
    return filled


def _around(shape: Shape, axis: int) -> tuple[int, int, int]:
    sizes = list(map(room, shape))
    return math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :])
