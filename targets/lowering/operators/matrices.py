"""These lowerings write Det, EyeLike, and the matrix products that TensorRT lacks."""

import itertools
import math

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder, required
from converters.graph.shapes import fixed_sizes, is_float, rank_of
from targets.lowering.indices import counting, reshaped, sizes_of
from targets.lowering.operators.scatters import MOST_COMPARISONS
from targets.lowering.rewrite import Results, Target, keep_in_fp32, like, lowers
from targets.tracing.annotation import traced_shapes

T = ir.DataType
_LARGEST_DETERMINANT = 5


@lowers("Det")
def _determinant(build: Builder, node: ir.Node, x: ir.Value) -> Results:
    """Leibniz's sum over all permutations, which is short for the small matrices of geometry."""
    sizes = sizes_of(build, x)
    if not sizes or not isinstance(side := sizes[-1], int) or side > _LARGEST_DETERMINANT:
        return None
    orders = np.array(list(itertools.permutations(range(side))), np.int64)
    signs = like(x, np.linalg.det(np.eye(side)[orders]).round())
    flat = reshaped(build, x, [*sizes[:-2], side * side])
    factors = build.op("Gather", flat, orders + side * np.arange(side), axis=len(sizes) - 2)
    terms = build.op("Mul", build.along("ReduceProd", factors, [-1], keepdims=0), signs)
    return [keep_in_fp32(build.along("ReduceSum", terms, [-1], keepdims=0))]


@lowers("EyeLike", when=lambda target, node: True)
def _identity_matrix(build: Builder, node: ir.Node, x: ir.Value, *, k: int = 0, dtype: int = 0) -> Results:
    """The parser's own needs a fixed shape. Cleanup has folded that case away."""
    sizes, wanted = sizes_of(build, x), T(dtype) if dtype else x.dtype
    if not sizes or wanted is None:
        return None
    diagonals = build.op("Sub", counting(build, sizes[1]), counting(build, sizes[0], 1))
    return [build.cast(build.op("Equal", diagonals, k), wanted)]


def _takes_integers(target: Target, node: ir.Node) -> bool:
    types = {value.dtype for value in node.inputs if value} - {None}
    return types <= {T.INT32, T.INT64}


@lowers("MatMul", when=_takes_integers, detail="MatMul of integers as Mul and ReduceSum")
def _integer_product(build: Builder, node: ir.Node, left: ir.Value, right: ir.Value) -> Results:
    results, given = traced_shapes(node.outputs[0]), traced_shapes(left)
    if is_float(left) or not results or not given or not rank_of(right):
        return None
    if max(map(math.prod, results)) * max(shape[-1] for shape in given) > MOST_COMPARISONS:
        return None
    if rank_of(right) == 1:
        return [build.along("ReduceSum", build.op("Mul", left, right), [-1], keepdims=0)]
    columns = right if rank_of(left) == 1 else build.along("Unsqueeze", right, [-3])
    terms = build.op("Mul", build.along("Unsqueeze", left, [-1]), columns)
    return [build.along("ReduceSum", terms, [-2], keepdims=0)]


def _is_vector_by_stack(target: Target, node: ir.Node) -> bool:
    return rank_of(required(node)) == 1 and len(fixed_sizes(required(node, 1))) > 2


@lowers("MatMul", when=_is_vector_by_stack, detail="MatMul's vector as a row")
def _as_a_row(build: Builder, node: ir.Node, vector: ir.Value, stack: ir.Value) -> Results:
    if not is_float(stack):
        return None
    return [build.along("Squeeze", build.op("MatMul", build.along("Unsqueeze", vector, [0]), stack), [-2])]
