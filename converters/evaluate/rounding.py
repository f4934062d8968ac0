"""This module tells rounding from a fault, where two graphs that should agree do not.

How far rounding moves a result depends on the weights: a sum may cancel, a Sigmoid may be in its tail, and a
TopK may choose among equal scores. So that is measured. One of the graphs runs again and again with errors
of a few units in the last place, and a difference is forgiven only where those cause one as large.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import repeat

import numpy as np
import onnx_ir as ir

from converters.evaluate.compare import TOLERANCE, compare
from converters.evaluate.runtime import CannotRun, Session
from converters.findings import Check
from converters.graph.editing import Builder, constant_of, input_of, swap_names
from converters.graph.names import name_of
from converters.graph.operators import RANDOM, RECURRENT, WEIGHTED, op
from converters.graph.shapes import infer_shapes
from converters.graph.structure import downstream
from converters.heads.nms.rules import Nms
from converters.predictor.runner import Arrays, Outputs

MARGIN = 4
"""A difference may be so many times the largest that the errors were seen to cause."""

_RELATIVE = 2.0**-19
"""A sum of a thousand float32 terms is off by about a quarter of this."""
_ABSOLUTE = 2.0**-22
"""Runtimes approximate the squashing functions to this, however small the result."""
_SUMS = WEIGHTED | RECURRENT | {"Einsum", "ReduceSum", "ReduceMean", "GlobalAveragePool", "Softmax"}
_SUMS |= {f"{kind}Normalization" for kind in ("Batch", "Instance", "Layer", "Group")}
_SQUASHING = frozenset({"Sigmoid", "Tanh", "Erf"})
_RANKED_INPUT = {"TopK": 0, "NonMaxSuppression": 1}
_STEPPING = {*_RANKED_INPUT, "ArgMax", "ArgMin", "Hardmax", "Round", "Floor", "Ceil", "Sign", "Mod", "Equal"}
_STEPPING |= {"Less", "LessOrEqual", "Greater", "GreaterOrEqual", "QuantizeLinear", "DynamicQuantizeLinear"}
"""After these, the least error can move a value any distance."""
_JUMP = 1e-3
"""Of an output's largest value. Rounding that moves a ranked row further has put another in its place."""
_CHAOS = 1e-2
"""Without a step, a graph that rounding moves further has lost what its source computes."""
_MOST_TRIALS, _FEWEST_TRIALS, _HOPELESS_SHARE = 24, 4, 0.05
_ENOUGH_ROWS = 8
_MOST_OUTLIERS = 1e-4
"""Of an output's values. After many steps, as in a Q/DQ graph, each run moves a few that none did before."""


def rounded_otherwise(model: ir.Model) -> ir.Model:
    """A copy that makes other, seeded, rounding errors in every run. Its tensors keep their names."""
    if drawn := next((node for node in model.graph.all_nodes() if _draws_numbers(node)), None):
        raise CannotRun(f"{drawn.op_type} would pass for rounding", "Remove the model's randomness.")
    noisy = infer_shapes(model.clone())
    nodes, build = list(noisy.graph), Builder(noisy.graph, "rounding")

    def errors(like: ir.Value, around: float, size: float) -> ir.Value:
        seed = float(len(build.taken))
        return build.op("RandomUniformLike", like, low=around - size, high=around + size, seed=seed)

    for node, following in zip(nodes, [*nodes[1:], None], strict=False):
        kind, result = op(node), node.outputs[0]
        index = 1 if kind in WEIGHTED else _RANKED_INPUT.get(kind)
        if index is not None and (operand := input_of(node, index)) and operand.dtype == ir.DataType.FLOAT:
            build.before = node
            blurred = build.op("Mul", operand, errors(operand, 1, _RELATIVE))
            if kind in _RANKED_INPUT:  # no order is laid down among zeros either
                blurred = build.op("Add", blurred, errors(operand, 0, 1e-30))
            node.replace_input_with(index, blurred)
        if kind in _SUMS | _SQUASHING and result.name and result.dtype == ir.DataType.FLOAT:
            build.before, readers = following, result.uses()
            if kind in _SUMS:
                blurred = build.op("Mul", result, errors(result, 1, _RELATIVE))
            else:
                blurred = build.op("Add", result, errors(result, 0, _ABSOLUTE))
            blurred.type = result.type
            for reader, place in readers:
                reader.replace_input_with(place, blurred)
            noisy.graph.outputs[:] = [blurred if each is result else each for each in noisy.graph.outputs]
            swap_names(result, blurred)
    return noisy


def forgive_rounding(
    check: Check,
    model: Callable[[], ir.Model],
    runs: Sequence[tuple[Arrays, Outputs, Outputs]],
    tolerance: float = TOLERANCE,
    nms: Nms | None = None,
) -> Check:
    """Judges a failed comparison again. Each run is its feeds, what `model` gave, and what the other gave.

    If rounding decides nearly all of an output, nothing was shown, and the check has not run.
    """
    runs = [(feeds, {name: own[name] for name in other if name in own}, other) for feeds, own, other in runs]
    if check.status != "failed" or not runs or not all(_are_alike(own, other) for _, own, other in runs):
        return check
    try:
        graph = model()
        session, ranked = Session(rounded_otherwise(graph), optimize=False), _ranked_outputs(graph.graph)
        stepped = _stepped_outputs(graph.graph)
        spreads = [_Spread(own, other, ranked, stepped, tolerance) for _, own, other in runs]
        for (feeds, _, _), spread in zip(runs, spreads, strict=True):
            if not spread.explain(map(session.run, repeat(feeds))):
                break
    except CannotRun:
        return check
    again = compare(check.name, ((each.own, each.forgiven()) for each in spreads), tolerance, nms)
    if again.status != "passed":
        return check if again.status == "failed" else again
    if undecided := [name for name in runs[0][1] if not any(each.is_judged(name) for each in spreads)]:
        return Check.not_run(check.name, f"rounding alone decides nearly all of output '{undecided[0]}'")
    detail = f"the model's own rounding explains this: {check.detail}"
    return Check(name=check.name, status="passed", detail=detail, figures=check.figures)


class _Spread:
    """This holds how far rounding was seen to move each value of one run."""

    def __init__(
        self, own: Outputs, other: Outputs, ranked: dict[str, set[int]], stepped: set[str], tolerance: float
    ) -> None:
        self.own, self.other, self.stepped, self.tolerance = own, other, stepped, tolerance
        self.scales = {
            name: float(np.abs(each[np.isfinite(each)]).max(initial=0)) for name, each in own.items()
        }
        self.gaps = {name: _distance(own[name], other[name]) for name in own}
        self.moves = {name: np.zeros_like(gap) for name, gap in self.gaps.items()}
        self.outliers = dict.fromkeys(stepped & own.keys(), 0)
        self.row_axes = {
            name: _row_axis(own[name].shape, ranked[name])
            for name in own
            if name in ranked and own[name].ndim
        }

    def explain(self, trials: Iterator[Arrays]) -> bool:
        """Takes trials until they explain every difference, or plainly will not."""
        for done in range(_MOST_TRIALS + 1):
            excused = self._excused()
            left = max(
                (self._differs(name) & ~excused[name]).sum() / max(excused[name].size, 1) for name in excused
            )
            if not left or done == _MOST_TRIALS or (done >= _FEWEST_TRIALS and left > _HOPELESS_SHARE):
                break
            for name, array in next(trials).items():
                if name in self.own and array.shape == self.own[name].shape:
                    self._add(name, _distance(self.own[name], array), is_late=2 * done >= _MOST_TRIALS)
        return not left

    def _add(self, name: str, move: np.ndarray, is_late: bool) -> None:
        """A late trial also shows how many values a sound run may move further than all before it."""
        if is_late and name in self.outliers:
            new = move > np.maximum(MARGIN * self.moves[name], self.tolerance * self.scales[name])
            self.outliers[name] += int(new.sum())
        self.moves[name] = np.maximum(self.moves[name], move)

    def forgiven(self) -> Arrays:
        return {
            name: np.where(mask, self.own[name], self.other[name]) for name, mask in self._excused().items()
        }

    def is_judged(self, name: str) -> bool:
        """Whether enough of the output is close on both sides for a fault to have shown."""
        axis = self.row_axes.get(name)
        close = self.gaps[name] <= max(self.tolerance, _CHAOS if axis is None else _JUMP) * self.scales[name]
        if axis is None:
            return 2 * int(close.sum()) >= close.size
        rows = close.all(tuple(range(axis + 1, close.ndim)))
        return int(rows.sum()) >= min(_ENOUGH_ROWS, rows.size / 2)

    def _differs(self, name: str) -> np.ndarray:
        return self.gaps[name] > self.tolerance * self.scales[name]

    def _excused(self) -> dict[str, np.ndarray]:
        """A row that a tie has replaced may be any other of that tie, but for the values that all share."""
        excused = {name: np.asarray(gap <= MARGIN * self.moves[name]) for name, gap in self.gaps.items()}
        for name in excused.keys() - self.stepped:
            excused[name] &= self.gaps[name] <= max(_CHAOS * self.scales[name], MARGIN * _ABSOLUTE)
        jumps = {name: self.moves[name] > _JUMP * self.scales[name] for name in self.row_axes}
        replaced: dict[tuple[int, ...], np.ndarray] = {}
        for name, axis in self.row_axes.items():
            rows = jumps[name].any(tuple(range(axis + 1, jumps[name].ndim)))
            replaced[rows.shape] = np.asarray(replaced.get(rows.shape, rows) | rows)
        for name, axis in self.row_axes.items():
            jumped = jumps[name]
            rows = replaced[jumped.shape[: axis + 1]].reshape(
                jumped.shape[: axis + 1] + (1,) * (jumped.ndim - axis - 1)
            )
            excused[name] |= rows & jumped.any(tuple(range(axis + 1)))
        for name in self.outliers:
            left = self._differs(name) & ~excused[name]
            if self._are_outliers(name, left):
                excused[name] |= left
        return excused

    def _are_outliers(self, name: str, left: np.ndarray) -> bool:
        """Whether these values are as few as the trials' outliers, and each moved as one of its size did.

        The size matters where a box's pixels lie beside its scores.
        """
        if not 0 < left.sum() <= min(self.outliers[name], _MOST_OUTLIERS * left.size):
            return False
        sizes = np.abs(self.own[name].astype(np.float64))
        outliers = zip(sizes[left], self.gaps[name][left], strict=True)
        return all(gap <= self.moves[name].max(where=sizes <= size, initial=0) for size, gap in outliers)


def _are_alike(own: Outputs, other: Outputs) -> bool:
    """Rounding explains no other shape, and no NaN."""
    return own.keys() == other.keys() and all(
        array.shape == other[name].shape and np.array_equal(np.isfinite(array), np.isfinite(other[name]))
        for name, array in own.items()
    )


def _distance(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    finite = np.isfinite(one) & np.isfinite(other)
    first, second = (np.where(finite, each, 0).astype(np.float64) for each in (one, other))
    return np.asarray(np.abs(first - second))


def _draws_numbers(node: ir.Node) -> bool:
    if op(node) == "Dropout" and (training := input_of(node, 2)):
        return (flag := constant_of(training)) is None or bool(flag.any())
    return op(node) in RANDOM


def _stepped_outputs(graph: ir.Graph) -> set[str]:
    """The outputs that need not change smoothly. A subgraph or a narrowing Cast may hold a step too."""

    def steps(node: ir.Node) -> bool:
        if op(node) == "Cast":
            return node.attributes["to"].as_int() not in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
        return op(node) in _STEPPING | {"If", "Loop", "Scan"} or bool(node.domain)

    results = [value for node in graph if steps(node) for value in node.outputs]
    reached = downstream(graph, results, values_only=True).union(results)
    return {name_of(value) for value in graph.outputs if value in reached}


def _ranked_outputs(graph: ir.Graph) -> dict[str, set[int]]:
    """The outputs that follow a ranking, each with the numbers of rows that those are known to keep."""
    ranked: dict[str, set[int]] = {}
    for node in (node for node in graph if op(node) in _RANKED_INPUT):
        count = constant_of(input_of(node, 1)) if op(node) == "TopK" else None
        for value in downstream(graph, node.outputs, values_only=True).intersection(graph.outputs):
            ranked.setdefault(name_of(value), set()).update(() if count is None else count.ravel().tolist())
    return ranked


def _row_axis(shape: Sequence[int], counts: set[int]) -> int:
    axes = [axis for axis, size in enumerate(shape) if size in counts and (axis or len(shape) == 1)]
    return axes[0] if axes else int(np.argmax(shape))
