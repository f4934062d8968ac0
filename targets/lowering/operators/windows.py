"""These lowerings write operators on sliding windows as convolutions, or by gathering each window's cells."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder, input_of, required, settings_of
from converters.graph.shapes import fixed_sizes
from converters.graph.structure import is_used
from targets.lowering.indices import (
    INT32_MAX,
    Size,
    counting,
    flat_index,
    on_sizes,
    product,
    reshaped,
    shape_of,
    sizes_of,
)
from targets.lowering.rewrite import Results, Target, keep_in_fp32, like, lowers
from targets.tracing.annotation import traced_constant

_MOST_SPATIAL_AXES = 3


def _geometry(node: ir.Node, count: int) -> tuple[list[int], list[int], list[int]]:
    """The strides, the dilations and the pads."""
    strides, steps = (
        list(node.attributes.get_ints(name) or [1] * count) for name in ("strides", "dilations")
    )
    return strides, steps, list(node.attributes.get_ints("pads") or [0] * 2 * count)


def _pads(node: ir.Node, kernel: Sequence[int]) -> list[int] | None:
    """None where `auto_pad` makes them depend on a dynamic size."""
    (strides, steps, pads), mode = _geometry(node, len(kernel)), node.attributes.get_string("auto_pad", "")
    if not mode.startswith("SAME"):
        return pads
    totals = []
    for size, cells, stride, step in zip(
        fixed_sizes(required(node))[2:], kernel, strides, steps, strict=True
    ):
        if size is None and stride > 1:
            return None
        totals.append(max((cells - 1) * step - ((size or 1) - 1) % stride, 0))
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if mode == "SAME_UPPER" else more + less


def _is_refused(target: Target, node: ir.Node) -> bool:
    rounds_down = not node.attributes.get_int("ceil_mode")
    return rounds_down and (target.lacks(node) or target.refuses_attribute(node))


@lowers("AveragePool", "LpPool", when=_is_refused, detail="{op} as a Conv of ones", name="lower_pooling")
def _summed_windows(
    build: Builder, node: ir.Node, x: ir.Value, *, kernel_shape: Sequence[int], p: int = 2
) -> Results:
    sizes = sizes_of(build, x)
    if not sizes or not isinstance(channels := sizes[1], int) or (pads := _pads(node, kernel_shape)) is None:
        return None
    settings = settings_of(node, "p", "count_include_pad", "ceil_mode", "auto_pad", "pads")

    def summed(value: ir.Value, groups: int) -> ir.Value:
        ones = like(x, np.ones((groups, 1, *kernel_shape)))
        return build.op("Conv", value, ones, group=groups, pads=pads, **settings)

    if node.op_type == "LpPool":
        powers = build.op("Pow", build.op("Abs", x), like(x, p))
        return [keep_in_fp32(build.op("Pow", summed(powers, channels), like(x, 1 / p)))]
    if node.attributes.get_int("count_include_pad") or not any(pads):
        return [build.op("Div", summed(x, channels), like(x, math.prod(kernel_shape)))]
    image = build.op("Expand", like(x, 1), shape_of(build, [1, 1, *sizes[2:]]))
    return [build.op("Div", summed(x, channels), summed(image, 1))]


@lowers("LRN", when=Target.refuses_attribute)
def _local_response(
    build: Builder,
    node: ir.Node,
    x: ir.Value,
    *,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
) -> Results:
    squares = build.op("Reshape", build.op("Mul", x, x), [0, 0, 1, -1])
    across = build.op("Transpose", squares, perm=[0, 2, 1, 3])
    pads = [(size - 1) // 2, 0, size // 2, 0]
    means = build.op("AveragePool", across, kernel_shape=[size, 1], pads=pads, count_include_pad=1)
    energy = build.op("Mul", build.op("Reshape", means, build.op("Shape", x)), like(x, alpha))
    divisor = build.op("Pow", build.op("Add", energy, like(x, bias)), like(x, beta))
    return [build.op("Div", x, keep_in_fp32(divisor))]


def _first_of_plane(build: Builder, sizes: Sequence[Size]) -> ir.Value:
    """[N, C, 1...]: where each channel of each image begins in the flattened tensor."""
    planes = [counting(build, sizes[axis], len(sizes) - 1 - axis) for axis in (0, 1)]
    return build.op("Mul", flat_index(build, planes, sizes[:2]), product(build, sizes[2:]))


@lowers(
    "MaxPool",
    when=lambda target, node: any(value.name for value in node.outputs[1:]),
    detail="MaxPool's indices as the first largest cell of each window",
    name="lower_pooling",
)
def _with_indices(build: Builder, node: ir.Node, x: ir.Value, *, kernel_shape: Sequence[int]) -> Results:
    sizes, count = sizes_of(build, x), len(kernel_shape)
    values = build.op("MaxPool", x, **settings_of(node, "storage_order"))
    if not is_used(node.outputs[1]):
        return [values]
    if not sizes or count > _MOST_SPATIAL_AXES or (pads := _pads(node, kernel_shape)) is None:
        return None
    values.shape = node.outputs[0].shape and node.outputs[0].shape.copy()
    if not (pooled := sizes_of(build, values)):
        return None
    # The cells are [N, C, rows, cells down, columns, cells across], and those in the padding are marked.
    (strides, steps, _), cells, places, outside = _geometry(node, count), x, [], []
    for axis in range(count):
        starts = build.op("Mul", counting(build, pooled[axis + 2], 1), strides[axis])
        at = build.op("Add", starts, np.arange(kernel_shape[axis], dtype=np.int64) * steps[axis] - pads[axis])
        bounded = build.op("Min", build.op("Max", at, 0), on_sizes(build, "Sub", sizes[axis + 2], 1))
        cells = build.op("Gather", cells, bounded, axis=2 + 2 * axis)
        shape = [-1, kernel_shape[axis], *[1] * 2 * (count - 1 - axis)]
        places.append(build.op("Reshape", bounded, shape))
        outside.append(build.op("Not", build.op("Equal", places[-1], build.op("Reshape", at, shape))))
    flat, within = flat_index(build, places, sizes[2:]), [3 + 2 * axis for axis in range(count)]
    for mask in outside:
        flat, cells = (
            build.op("Where", mask, INT32_MAX, flat),
            build.op("Where", mask, like(x, -np.inf), cells),
        )
    largest = keep_in_fp32(build.along("ReduceMax", cells, within))
    beaten = keep_in_fp32(build.op("Less", cells, largest))
    first = build.along("ReduceMin", build.op("Where", beaten, INT32_MAX, flat), within, keepdims=0)
    if node.attributes.get_int("storage_order"):
        backwards = build.op(
            "Reshape", counting(build, product(build, sizes[2:])), shape_of(build, sizes[:1:-1])
        )
        first = build.op("Gather", build.op("Reshape", build.op("Transpose", backwards), [-1]), first)
    return [values, build.op("Add", first, _first_of_plane(build, sizes))]


def _tiles(node: ir.Node, kernel: Sequence[int]) -> bool:
    """Whether the windows lie side by side, with no gaps and no padding."""
    strides, steps, pads = _geometry(node, len(kernel))
    is_padded = any(pads) or node.attributes.get_string("auto_pad", "").startswith("SAME")
    return strides == list(kernel) and set(steps) == {1} and not is_padded


def _undoes_a_pool(target: Target, node: ir.Node) -> bool:
    pool, kernel = required(node, 1).producer(), node.attributes["kernel_shape"].as_ints()
    if pool is None or pool.op_type != "MaxPool" or pool.attributes.get_int("storage_order"):
        return False
    space = [fixed_sizes(value)[1:] for value in (required(pool), node.outputs[0], required(node))]
    if not all(space) or None in space[0] or space[0] != space[1] or not _tiles(pool, kernel):
        return False
    same_kernel = pool.attributes["kernel_shape"].as_ints() == kernel
    return same_kernel and space[0][1:] == [
        (size or 0) * k for size, k in zip(space[2][1:], kernel, strict=True)
    ]


@lowers("MaxUnpool", when=_undoes_a_pool, detail="MaxUnpool as a mask")
def _masked(
    build: Builder, node: ir.Node, x: ir.Value, indices: ir.Value, *, kernel_shape: Sequence[int]
) -> Results:
    """Each index is known to lie in its own window, so it is compared with that window's cells alone."""
    pooled, space = sizes_of(build, x), [size or 0 for size in fixed_sizes(node.outputs[0])[2:]]
    split = [part for size, cells in zip(space, kernel_shape, strict=True) for part in (size // cells, cells)]
    places = np.arange(math.prod(space), dtype=np.int64).reshape(split)
    within, sizes = [3 + 2 * axis for axis in range(len(space))], [*pooled[:2], *space]
    local = build.along("Unsqueeze", build.op("Sub", indices, _first_of_plane(build, sizes)), within)
    spread = build.op(
        "Where", build.op("Equal", local, places), build.along("Unsqueeze", x, within), like(x, 0)
    )
    return [reshaped(build, spread, sizes)]


@lowers("MaxUnpool", detail="MaxUnpool as a scatter")
def _scattered(
    build: Builder, node: ir.Node, x: ir.Value, indices: ir.Value, *, kernel_shape: Sequence[int]
) -> Results:
    """With an `output_shape`, the indices are places in that shape, as in PyTorch and ONNX Runtime."""
    pooled, count = sizes_of(build, x), len(kernel_shape)
    if not pooled:
        return None
    if (shape := input_of(node, 2)) is None:
        (strides, _, pads), sizes = _geometry(node, count), pooled[:2]
        for axis, size in enumerate(pooled[2:]):
            extra = kernel_shape[axis] - strides[axis] - pads[axis] - pads[axis + count]
            sizes.append(on_sizes(build, "Add", on_sizes(build, "Mul", size, strides[axis]), extra))
    else:
        sizes = [*pooled[:2], *_listed(build, shape, count + 2)[2:]]
    zeros = build.op("Expand", like(x, 0), shape_of(build, [product(build, sizes)]))
    flat = (build.op("Reshape", each, [-1]) for each in (indices, x))
    return [reshaped(build, build.op("ScatterElements", zeros, *flat), sizes)]


def _listed(build: Builder, shape: ir.Value, count: int) -> list[Size]:
    fixed = traced_constant(shape)
    return [build.op("Gather", shape, at) for at in range(count)] if fixed is None else fixed.tolist()


@lowers("Col2Im")
def _folded(build: Builder, node: ir.Node, x: ir.Value, image: ir.Value, block: ir.Value) -> Results:
    """A Transpose where the blocks tile the image. Otherwise a ConvTranspose puts each cell in its place."""
    given, sizes = traced_constant(block), sizes_of(build, x)
    if given is None or not sizes or not isinstance(sizes[1], int) or given.size > _MOST_SPATIAL_AXES:
        return None
    kernel, count = given.tolist(), given.size
    (strides, steps, pads), space = _geometry(node, count), _listed(build, image, count)
    cells, blocks = math.prod(kernel), []
    for axis, size in enumerate(space):
        slack = pads[axis] + pads[axis + count] + strides[axis] - (kernel[axis] - 1) * steps[axis] - 1
        blocks.append(on_sizes(build, "Div", on_sizes(build, "Add", size, slack), strides[axis]))
    result_sizes = [sizes[0], sizes[1] // cells, *space]
    planes = product(build, result_sizes[:2])
    fits = all(isinstance(size, int) and not size % k for size, k in zip(space, kernel, strict=True))
    if fits and _tiles(node, kernel):
        order = [0, *(at for axis in range(1, count + 1) for at in (axis + count, axis))]
        moved = build.op("Transpose", reshaped(build, x, [planes, *kernel, *blocks]), perm=order)
        return [reshaped(build, moved, result_sizes)]
    windows = [(k - 1) * step + 1 for k, step in zip(kernel, steps, strict=True)]
    # Wider by what the last stride leaves over, which then needs no padding.
    weights = np.zeros(
        (cells, 1, *(window + stride - 1 for window, stride in zip(windows, strides, strict=True)))
    )
    taps = (slice(0, window, step) for window, step in zip(windows, steps, strict=True))
    weights[(slice(None), slice(None), *taps)] = np.eye(cells).reshape(cells, 1, *kernel)
    columns = reshaped(build, x, [planes, cells, *blocks])
    spread = build.op(
        "ConvTranspose", columns, like(x, weights), strides=strides, kernel_shape=weights.shape[2:]
    )
    ends = shape_of(
        build, [on_sizes(build, "Add", size, pad) for size, pad in zip(space, pads, strict=False)]
    )
    return [
        reshaped(
            build, build.op("Slice", spread, pads[:count], ends, list(range(2, count + 2))), result_sizes
        )
    ]
