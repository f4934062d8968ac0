"""This module finds the nodes that FP16 would break.

ONNX Runtime on a CPU computes FP16 graphs in FP32 and hides overflow, so this goes by measured ranges.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from converters.graph.editing import constant_of, required
from converters.graph.interface import Interface
from converters.graph.names import key, name_of
from converters.graph.operators import WEIGHTED, op
from converters.graph.structure import ancestors, descendants, readers
from converters.heads.nms.exported_plugins import exported_plugins
from converters.heads.nms.node import DOMAIN, find_nms
from converters.heads.nms.rules import Role
from converters.heads.nms.suppression import is_nms_loop
from converters.precision.statistics.observers import inner_sum
from converters.precision.structure import FLOAT, activations, layers, sizes

LARGEST = 65504.0
SMALLEST = 2.0**-24
# Inputs in service reach further than the samples did.
HEADROOM = 2
# Photos have reached nearly four times the peaks of generated pictures.
GENERATED_HEADROOM = 4 * HEADROOM
_EXACT_INTEGERS = 2048
_PLACES: tuple[Role, ...] = ("keypoints", "angles", "pixel_boxes")
_FEW_DIGITS = 64 * SMALLEST
_PRODUCTS = WEIGHTED | {"Mul", "Div"}
_ROOTS = frozenset({"Sqrt", "Pow", "Reciprocal", "Expand", "Unsqueeze", "Reshape"})
_SINGULAR_AT_ZERO = frozenset({"Div", "Log", "Reciprocal", "Pow"})


def unsafe_in_fp16(
    model: ir.Model, interface: Interface, peaks: Mapping[str, float], headroom: float = HEADROOM
) -> dict[str, str]:
    """By node, the reason. It holds no measured figure, so a little more data leaves the plan as it was."""
    graph = model.graph
    live = activations(graph)
    shapes = sizes(model, interface, "max") if any(op(node) == "ReduceMean" for node in graph) else {}
    indices = _large_integers(graph, live, peaks)
    guarded = _guarded_by_epsilon(graph)
    selecting = _around_nms(model)
    unsafe: dict[str, str] = {}
    for node in graph:
        if not any(name_of(value) in live for value in node.inputs if value):
            continue
        reasons = list(_overflows(node, peaks, shapes, LARGEST / headroom))
        if node.domain == DOMAIN:
            reasons.append("NMS counts with its floats")
        if not selecting.isdisjoint(node.outputs):
            reasons.append("it is part of NMS, or of the box decoding around it")
        if node in guarded:
            reasons.append("it relies on an epsilon that FP16 rounds to zero")
        if any(value in indices for value in node.inputs):
            reasons.append("it reads whole numbers that FP16 cannot hold exactly")
        if reasons:
            # Lowering gives each result of NMS its own nodes, which follow that result.
            names = map(name_of, node.outputs) if node.domain == DOMAIN else [key(node)]
            unsafe |= dict.fromkeys(names, reasons[0])
    return unsafe


def _around_nms(model: ir.Model) -> set[ir.Value]:
    """From the last weighted layers, through a model's own NMS, to the next.

    Such models shift each box by thousands of pixels for each class, and the samples may hold only class 0.
    The coordinates that go into our own NMS count too: at 1,024 pixels, FP16 has no fractions left.
    """
    graph = model.graph
    results = [node.outputs[-1] for node in graph if is_nms_loop(node) or op(node) == "NonMaxSuppression"]
    found = find_nms(model)
    places = (
        [found.boxes, *(found.further[role] for role in _PLACES if role in found.further)] if found else []
    )
    results += [value for node in exported_plugins(graph) for value in node.outputs]

    def unweighted(node: ir.Node) -> bool:
        return op(node) not in WEIGHTED

    ends = {layer.output for layer in layers(graph)} if results or places else set()
    before = ancestors(results + places, lambda node: unweighted(node) and node.outputs[0] not in ends)
    around = (before - ends) | descendants(results, unweighted)
    return {value for value in around if op(value.producer()) not in WEIGHTED}


def _overflows(
    node: ir.Node, peaks: Mapping[str, float], shapes: Mapping[str, tuple[int, ...]], limit: float
) -> Iterator[str]:
    if any(peaks.get(name_of(value), 0) > limit for value in node.outputs):
        yield "its result overflows"
    for index, value in enumerate(node.inputs):
        if value and peaks.get(name_of(value), 0) > limit:
            yield "its input overflows"
        elif op(node) != "Clip" and (constant := _float_constant(value)) is not None:
            peak = np.abs(constant).max(initial=0, where=np.isfinite(constant))
            if peak > LARGEST:
                yield "a constant overflows"
            elif 0 < peak < _FEW_DIGITS and index < 2 and op(node) in _PRODUCTS:
                yield "a factor is too small to keep its digits"
    if _inner_sum(node, peaks, shapes) > limit:
        yield "the sum inside it overflows"


def _inner_sum(node: ir.Node, peaks: Mapping[str, float], shapes: Mapping[str, tuple[int, ...]]) -> float:
    result = peaks.get(key(node), 0)
    if op(node) == "ReduceL2":
        return result**2
    if op(node) == "ReduceMean":
        whole, means = (math.prod(shapes.get(name, ())) for name in (name_of(required(node, 0)), key(node)))
        return result * whole / max(means, 1)
    return peaks.get(inner_sum(node), 0)


def _float_constant(value: ir.Value | None) -> np.ndarray | None:
    return constant_of(value) if value is not None and value.dtype == FLOAT else None


def _guarded_by_epsilon(graph: ir.Graph) -> set[ir.Node]:
    """From an epsilon that vanishes to the division or logarithm that it keeps from zero."""
    guarded: set[ir.Node] = set()
    for node in graph:
        if op(node) in ("Add", "Max", "Clip") and any(map(_vanishes, node.inputs)):
            passed = descendants(node.outputs, lambda after: op(after) in _ROOTS)
            chain = {after for value in passed for after in readers(value)}
            if any(op(after) in _SINGULAR_AT_ZERO for after in chain):
                guarded |= {node, *chain}
    return guarded


def _vanishes(value: ir.Value | None) -> bool:
    constant = _float_constant(value)
    return constant is not None and constant.size == 1 and bool(0 < abs(constant) < SMALLEST)


def _large_integers(
    graph: ir.Graph, live: Mapping[str, ir.Value], peaks: Mapping[str, float]
) -> set[ir.Value]:
    """Indices and counts that pass through floats."""
    counted: set[ir.Value] = set()
    for node in graph:
        sources = [value for value in node.inputs if value and name_of(value) in live]
        is_whole = counted.issuperset(sources) if sources else op(node) == "Cast"
        if key(node) in live and is_whole:
            counted.update(node.outputs)
    return {value for value in counted if peaks.get(name_of(value), 0) > _EXACT_INTEGERS}
