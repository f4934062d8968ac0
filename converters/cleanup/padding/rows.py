"""This module tells later stages which outputs hold selected rows, so that they compare those as sets."""

import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from converters.cleanup.padding.padder import Padder, Shape
from converters.cleanup.padding.sizes import Dim, Size, bound
from converters.graph.editing import required
from converters.graph.interface import Rows
from converters.graph.structure import downstream, ragged

_FILLING = {"Pad", "Concat", "Slice", "TopK"}


def counted_rows(count: str, size: Dim, shapes: Mapping[str, Shape]) -> Rows:
    """An output with rows along two axes is no list, and is left out."""
    varying = {name: [dim for dim in shape if isinstance(dim, Size)] for name, shape in shapes.items()}
    lists = {name: _around(shapes[name], size) for name in shapes if varying[name] == [size]}
    return Rows(count=count, outputs=lists)


def self_padded_rows(pad: Padder, source: ir.Graph) -> Iterator[Rows]:
    """The outputs that the model itself fills to a fixed number of rows. `source` is the graph before."""
    ends = {value.name or "": value for value in pad.model.graph.outputs if value not in pad.shapes}
    filled = _filled(pad, source)
    sizes = {name: pad.numbers[value] for name, value in ends.items() if value in pad.numbers}
    counts = [name for name, dims in sizes.items() if dims.size == 1 and bound(dims.item()) in filled]
    found = []
    for length in reversed(filled):
        behind = {value.name for value in downstream(source, filled[length])}
        shapes = {name: pad.shape(value) for name, value in ends.items() if name in behind}
        lists = {name: _around(shape, length) for name, shape in shapes.items() if length in shape}
        if lists and length > 1:
            ends = {name: value for name, value in ends.items() if name not in lists}
            found.append(lists)
    for lists in found:
        yield Rows(count=counts[0] if len(counts) == len(found) == 1 else None, outputs=lists)


def _filled(pad: Padder, source: ir.Graph) -> dict[int, list[ir.Value]]:
    """By their number of rows, the lists of selected rows whose length does not depend on the image."""
    now = {value.name: value for node in pad.model.graph for value in node.outputs}
    now |= {value.name: value for value in pad.shapes}
    varying = ragged(source)
    filled: dict[int, list[ir.Value]] = {}
    for node in (node for node in source if node.op_type in _FILLING and node.outputs[0] in varying):
        result = now.get(node.outputs[0].name)
        if not result or result in pad.shapes:
            continue
        shapes = [pad.shapes.get(now[value.name], ()) for value in node.inputs if value and value.name in now]
        axes = [axis for shape in shapes for axis, dim in enumerate(shape) if isinstance(dim, Size)]
        if node.op_type == "TopK":  # tf2onnx scatters the rows into a fixed table, and sorts that
            axes = [node.attributes.get_int("axis", -1)]
        elif node.op_type == "Pad" and not axes and (data := now.get(required(node).name)):
            lists = downstream(source, itertools.chain(*filled.values()))
            grown = np.flatnonzero(np.not_equal(pad.example(data).shape, pad.example(result).shape)).tolist()
            axes = grown if required(node) in lists else []
        if axes:
            filled.setdefault(bound(pad.shape(result)[axes[0]]), []).extend(node.outputs)
    return filled


def _around(shape: Shape, rows: Dim) -> tuple[int, int, int]:
    sizes, axis = list(map(bound, shape)), shape.index(rows)
    return math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :])
