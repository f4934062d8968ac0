"""This pass gives a fixed size to all that follows a mask, an NMS, or a size counted from the image.

    rows[scores > 0.5]: [?, 5]     →     [A, 5], the selected rows first and then zeros, and their count

An engine's buffers are allocated before it runs, and TensorRT-RTX and releases before 8.5 have neither
NonZero nor an NMS that gives its true size.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from converters.cleanup.padding.arithmetic import sums_a_mask
from converters.cleanup.padding.padder import Padder, Shape
from converters.cleanup.padding.proof import cut_points, prove_padding
from converters.cleanup.padding.rows import counted_rows, self_padded_rows
from converters.cleanup.padding.sizes import Size, bound
from converters.cleanup.padding.walk import walk
from converters.cleanup.state import Change, State
from converters.errors import EngineryError, Unsupported
from converters.graph.cutting import prune
from converters.graph.editing import constant_of, replace_output, unique_name
from converters.graph.interface import Padding
from converters.graph.lineage import Lineage
from converters.graph.names import results_of
from converters.graph.operators import op
from converters.graph.shapes import forget_shapes, infer_shapes
from converters.graph.structure import ancestors, downstream, ragged, reads, selects
from converters.predictor.runner import Arrays


@dataclass(frozen=True)
class _Outputs:
    shapes: dict[str, Shape]
    """Of those that are padded."""
    counts: dict[str, tuple[str, int]]
    """Each new output, with an output and the axis whose real rows it counts."""

    def padded(self, arrays: Arrays) -> Arrays | None:
        """The source's results in their new form. None if they have more rows than there is room for."""
        results = dict(arrays)
        for name, shape in self.shapes.items():
            no_rows = [0 if isinstance(dim, Size) else dim for dim in shape]
            array = arrays[name] if arrays[name].size else arrays[name].reshape(no_rows)
            spare = [bound(dim) - size for dim, size in zip(shape, array.shape, strict=False)]
            if array.ndim != len(shape) or min(spare) < 0:
                return None
            results[name] = np.pad(array, [(0, size) for size in spare])
        for count, (name, axis) in self.counts.items():
            results[count] = np.array([[arrays[name].shape[axis] if arrays[name].size else 0]], np.int32)
        return results


def remember_unpadded(state: State) -> None:
    """Keeps the graph from before onnxsim and the unrolling, so that the padding's proof covers them too."""
    state.before_padding = state.model.clone() if selects(state.graph) else None


def pad_selections(state: State) -> None:
    """Leaves the graph with fixed sizes, or else as it was, with the reason in `unpadded`."""
    source = state.before_padding or state.model
    if not state.runs or state.batchable or not ragged(state.graph):
        return
    if state.has_other_axes:
        state.unpadded = "rows get a fixed size only if the inputs have no dynamic axis besides the batch"
        return
    reads_raw_head = state.settings.detection and state.settings.detection.head != "end_to_end"
    if reads_raw_head and "NonMaxSuppression" in map(op, source.graph.all_nodes()):
        return  # its padded rows could pass for a raw head
    try:
        attempt, pad = _walked(state, {})
        if limits := pad.rows_read():
            attempt, pad = _walked(state, limits)
        state.adopt(_finished(attempt, pad, state, source))
    except Unsupported as reason:
        state.unpadded = f"{'what follows' if reason.node is None else state.cite(reason.node)} {reason}"
    except EngineryError as error:
        state.unpadded = f"with a fixed number of rows it gave other results ({error.cause.rstrip('.')})"


def _walked(state: State, limits: Mapping[str | None, int]) -> tuple[State, Padder]:
    attempt = state.fork()
    model = attempt.model
    forget_shapes(model)
    nodes = _affected(infer_shapes(model).graph)
    inside, read = set(results_of(nodes)), dict.fromkeys(value for node in nodes for value in reads(node))
    outside = (value for value in read if value not in inside and value.graph is model.graph)
    entering = [value for value in outside if constant_of(value) is None]
    (seen,) = attempt.observe(entering, [state.runs[-1].feeds])
    forget_shapes(model)
    pad = Padder(model, {value: seen[value.name or ""] for value in entering}, limits)
    walk(pad, nodes)
    return attempt, pad


def _affected(graph: ir.Graph) -> list[ir.Node]:
    """The nodes behind a data-dependent size, and those that work such a size out from a mask."""
    varying = ragged(graph)
    sizes = varying | downstream(graph, [node.outputs[0] for node in graph if sums_a_mask(node)])
    needed = sizes & ancestors(varying, lambda node: not sizes.isdisjoint(node.outputs))
    return [node for node in graph if not needed.isdisjoint(node.outputs)]


def _finished(attempt: State, pad: Padder, state: State, source: ir.Model) -> State:
    varying = ragged(state.graph)
    behind = [value.name or "" for value in state.graph.outputs if value in varying]
    seen = state.observe(cut_points(state, source, behind))
    rows = list(self_padded_rows(pad, state.graph))
    outputs = _blank_outputs(pad)
    for count, (name, axis) in outputs.counts.items():
        rows.append(counted_rows(count, outputs.shapes[name][axis], outputs.shapes))
    lists = tuple(row for row in rows if row.outputs)
    marks = tuple(describe() for describe in pad.suppressions)
    padding = Padding(seam=tuple(seen[0]), outputs=(*behind, *outputs.counts), rows=lists, suppressions=marks)
    if any(outputs.padded(run.outputs) is None for run in state.runs):
        raise Unsupported("keeps more rows than TensorRT can sort", next(reversed(pad.selections)))
    prune(attempt.model)
    forget_shapes(attempt.model)
    attempt.refresh(layers=Lineage(state.model).carry(state.interface.layers, attempt.model), padding=padding)

    detail = _described(outputs, behind)
    change = Change(detail, list(pad.selections), outputs=lambda arrays: outputs.padded(arrays) or {})
    attempt.apply("padding", lambda _: change)
    attempt.findings.checks.pop()  # on the plain runs, from which nothing may have been selected
    proof = prove_padding(attempt, source, seen, behind, _last_counts(pad), outputs.padded)
    attempt.findings.require(proof, "")
    attempt.findings.warnings += [f"Cleanup {detail}."] * bool(outputs.shapes)
    return attempt


def _blank_outputs(pad: Padder) -> _Outputs:
    """Zeros in each output's padding, and a new output for each different number of real rows."""
    graph, build = pad.model.graph, pad.build
    build.before, build.prefix = None, "padding"
    shapes = {value.name or "": pad.shapes[value] for value in graph.outputs if value in pad.shapes}
    for value in [value for value in graph.outputs if value in pad.shapes]:
        replace_output(value, pad.blanked(value))
    counted: dict[Size, tuple[str, int]] = {}
    for name, shape in shapes.items():
        for axis, dim in enumerate(shape):
            if isinstance(dim, Size):
                counted.setdefault(dim, (name, axis))
    counts = {}
    for size, (name, axis) in counted.items():
        total = build.cast(build.op("Reshape", pad.value(size), [1, 1]), ir.DataType.INT32)
        total.name = unique_name(f"{name}_count", build.taken)
        graph.outputs.append(total)
        counts[total.name] = (name, axis)
    return _Outputs(shapes, counts)


def _last_counts(pad: Padder) -> list[str]:
    """Of the selections that feed no other. If these find rows, so did all before them."""
    graph = pad.model.graph
    counts = [size.count for size in pad.selections.values() if size.count.graph is graph]
    last = [one for one in counts if len(downstream(graph, [one]).intersection(counts)) == 1]
    return [count.name or "" for count in last]


def _described(outputs: _Outputs, behind: list[str]) -> str:
    parts = []
    for count, (first, axis) in outputs.counts.items():
        size = outputs.shapes[first][axis]
        names = ", ".join(name for name, shape in outputs.shapes.items() if size in shape)
        parts.append(f"padded {names} to {bound(size)} rows; the new output {count} counts the real ones")
    return "; ".join(parts) or f"gave fixed sizes to the tensors that lead to {', '.join(behind)}"
