"""These rules pad gathers and scatters: no index of the padding may reach a real value."""

import numpy as np
import onnx_ir as ir

from converters.cleanup.padding.padder import INT64, Padder, Shape
from converters.cleanup.padding.sizes import Size, bound
from converters.errors import Unsupported
from converters.graph.editing import required, settings_of


def gather(pad: Padder, node: ir.Node) -> Shape:
    """GatherElements too."""
    shape, picks = pad.shape(required(node)), pad.shape(required(node, 1))
    axis = node.attributes.get_int("axis", 0) % len(shape)
    _keep_in_range(pad, node, shape[axis : axis + 1])
    return [*shape[:axis], *picks, *shape[axis + 1 :]] if node.op_type == "Gather" else picks


def gather_nd(pad: Padder, node: ir.Node) -> Shape:
    shape, (*picks, depth) = pad.shape(required(node)), pad.shape(required(node, 1))
    first = node.attributes.get_int("batch_dims", 0)
    if isinstance(depth, Size):
        raise Unsupported("takes indices whose length depends on the image")
    _keep_in_range(pad, node, shape[first : first + depth])
    return [*picks, *shape[first + depth :]]


def _keep_in_range(pad: Padder, node: ir.Node, dims: Shape) -> None:
    """Padding points at row 0, and a negative index counts from the last real row."""
    build, indices = pad.build, pad.blanked(required(node, 1))
    if any(isinstance(dim, Size) for dim in dims):
        sizes = [pad.value(dim) for dim in dims]
        whole = build.op("Concat", *sizes, axis=0) if sizes[1:] else sizes[0]
        if not pad.shape(required(node, 1)):
            whole = build.along("Squeeze", whole, [0])
        indices = build.from_start(build.cast(indices, INT64), whole)
        indices = build.op("Where", build.op("Less", indices, 0), 0, indices)
    node.replace_input_with(1, indices)


def scatter_nd(pad: Padder, node: ir.Node) -> None:
    """The padding writes to a spare row, which is then cut off."""
    build, (data, indices, updates) = pad.build, (required(node, index) for index in range(3))
    shape, (*picks, depth) = pad.shape(data), pad.shape(indices)
    if isinstance(depth, Size) or pad.shape(updates) != [*picks, *shape[depth:]]:
        raise Unsupported("writes other rows than it has indices for")
    _keep_in_range(pad, node, shape[:depth])
    rows, places = bound(shape[0]), build.from_start(required(node, 1), list(map(bound, shape[:depth])))
    spare = np.eye(depth, dtype=np.int64)[0] * rows
    for axis in (axis for axis, dim in enumerate(picks) if isinstance(dim, Size)):
        places = build.op("Where", pad.real([*picks, depth], axis), places, spare)
    longer = build.op("Concat", data, build.slice(data, 0, 0, 1), axis=0)
    written = build.op("ScatterND", longer, places, updates, **settings_of(node))
    pad.replace(node, build.slice(written, 0, 0, rows), shape)
