"""The padding of a ConvTranspose that leaves it to `output_shape` or `auto_pad`."""

import onnx_ir as ir

from converters.graph.editing import required


def _has_implied_padding(node: ir.Node) -> bool:
    is_automatic = node.attributes.get_string("auto_pad", "NOTSET") != "NOTSET"
    adds = any(node.attributes.get_ints("output_padding", ()))
    return "output_shape" in node.attributes or (is_automatic and adds)


def _overlaps(node: ir.Node) -> list[tuple[int, int]]:
    """For each axis, its stride and how far a window reaches beyond that. Empty if the kernel is unknown."""
    given, weights = node.attributes, required(node, 1).shape
    kernel = given.get_ints("kernel_shape") or (
        weights.numpy()[2:] if weights and weights.is_static() else ()
    )
    strides, steps = (given.get_ints(name) or [1] * len(kernel) for name in ("strides", "dilations"))
    axes = zip(kernel, strides, steps, strict=False)
    return [(stride, (taps - 1) * step + 1 - stride) for taps, stride, step in axes]


def implied_totals(node: ir.Node) -> list[int] | None:
    """What ONNX cuts off each axis, at both ends together. None if that depends on a dynamic size."""
    given, axes = node.attributes, _overlaps(node)
    added = given.get_ints("output_padding") or [0] * len(axes)
    if not axes:
        return None
    if "output_shape" not in given:
        is_valid = given.get_string("auto_pad") == "VALID"
        return [0 if is_valid else overlap + more for (_, overlap), more in zip(axes, added, strict=True)]
    sizes = [size for size in list(required(node).shape or ())[2:] if isinstance(size, int)]
    if len(sizes) != len(axes):
        return None
    wanted = given["output_shape"].as_ints()[-len(axes) :]
    return [
        old * stride + overlap + more - new
        for old, (stride, overlap), more, new in zip(sizes, axes, added, wanted, strict=True)
    ]


def is_padded_otherwise(node: ir.Node) -> bool:
    """The parser cuts an odd pixel off the end, not the start. Under `auto_pad` it reads nothing else."""
    if not _has_implied_padding(node):
        return False
    totals, mode = implied_totals(node), node.attributes.get_string("auto_pad", "NOTSET")
    if totals is None:
        return True
    if mode == "NOTSET":
        return any(total % 2 or total < 0 for total in totals)
    parsed = [0 if mode == "VALID" else max(overlap, 0) for _, overlap in _overlaps(node)]
    return totals != parsed or any(node.attributes.get_ints("output_padding", ()))
