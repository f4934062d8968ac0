"""These checks compare two graphs one layer at a time.

Rounding makes a narrow model and its float32 version drift apart, so at their ends a small fault would pass
for noise. Both are therefore cut at every tensor that the narrow one rounds. Each part is fed what the narrow
model computed, and must give what it computed next, to within that one rounding.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from converters.cleanup.runs import Run
from converters.cleanup.widening.grid import Grid
from converters.evaluate.compare import TOLERANCE, compare
from converters.evaluate.runtime import CannotRun, Session
from converters.findings import Check
from converters.graph.cutting import add_outputs, remove_unused, with_outputs
from converters.graph.editing import constant_of, input_of, set_input
from converters.graph.initializers import add_initializer
from converters.graph.names import key, name_of, tensors_of
from converters.predictor.runner import Arrays

_HALF_ROUNDING = 4e-3
"""A few of float16's roundings, as a share of a tensor's largest value."""
_WEIGHTS_AND_ZERO = {
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), ((3, 5),)),
    **dict.fromkeys(("MatMulInteger", "DynamicQuantizeMatMul"), ((1, 3),)),
    "MatMulIntegerToFloat": ((1, 5),),
    "QAttention": ((1, 7),),
    "DynamicQuantizeLSTM": ((1, 9), (2, 11)),
}


@dataclass(frozen=True)
class Rounding:
    """A place where the quantized model rounds a tensor."""

    real: ir.Value
    """The tensor in the float graph."""
    levels: str
    """The tensor in the quantized graph."""
    grid: Grid | tuple[str, str] | None
    """Or the names of a scale and a zero point that are computed. None if `levels` are floats."""
    steps: float = 0.5
    margin: float = 0.0
    share: float = TOLERANCE
    """They may differ by so many steps, a margin, and this share of the largest value."""

    @property
    def names(self) -> list[str]:
        return [self.levels, *(self.grid if isinstance(self.grid, tuple) else ())]

    def expected(self, seen: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """The real numbers that the quantized graph held, and the difference that each is allowed."""
        levels = seen[self.levels]
        grid = Grid(seen[self.grid[0]], seen[self.grid[1]]) if isinstance(self.grid, tuple) else self.grid
        real, step = (grid.real(levels), grid.spread(levels.shape)[0]) if grid else (levels, np.zeros(()))
        return real, self.steps * step + self.margin + self.share * _peak(real)


def check_dequantized(
    name: str, quantized: ir.Model, model: ir.Model, roundings: Sequence[Rounding], runs: Sequence[Run]
) -> Check:
    ends = [name_of(value) for value in quantized.graph.outputs]
    source = with_outputs(quantized, [*ends, *(name for each in roundings for name in each.names)])
    _avoid_saturating_kernels(source)
    pairs = []
    shares: dict[str, float] = {}
    try:
        narrow, wide = Session(source, optimize=False), _Cut(model, [name_of(r.real) for r in roundings])
        for run in runs:
            seen = narrow.run(run.feeds)
            wanted = {name_of(each.real): each.expected(seen) for each in roundings}
            results = wide.run(run.feeds, {tensor: real for tensor, (real, _) in wanted.items()})
            for each in roundings:
                share = _share(results[name_of(each.real)], *wanted[name_of(each.real)])
                shares[each.levels] = max(shares.get(each.levels, 0.0), share)
            pairs.append(({end: seen[end] for end in ends}, {end: results[end] for end in ends}))
    except CannotRun as error:
        return Check(name=name, status="failed", detail=error.cause)
    layers, outputs = _verdict(name, shares), compare(name, pairs)
    return layers if shares and outputs.status != "failed" else outputs


def check_widened(name: str, half: ir.Model, model: ir.Model, cuts: list[str], runs: Sequence[Run]) -> Check:
    """ONNX Runtime rounds to float16 only between some nodes, so the narrow model is cut as well."""
    shares: dict[str, float] = {}
    try:
        whole = Session(with_outputs(half, cuts), optimize=False) if cuts else None
        narrow, wide = _Cut(half, cuts), _Cut(model, cuts)
        for run in runs:
            seen = whole.run(run.feeds) if whole else {}
            results = wide.run(run.feeds, {cut: array.astype(np.float32) for cut, array in seen.items()})
            for tensor, wanted in narrow.run(run.feeds, seen).items():
                allowed = _HALF_ROUNDING * _peak(wanted) if wanted.dtype.kind == "f" else 0.0
                allowed += float(np.finfo(np.float16).smallest_subnormal)
                shares[tensor] = max(shares.get(tensor, 0.0), _share(results[tensor], wanted, allowed))
    except CannotRun as error:
        return Check(name=name, status="failed", detail=error.cause)
    return _verdict(name, shares)


class _Cut:
    """A graph that gives some of its tensors, while their readers are fed other values."""

    def __init__(self, model: ir.Model, cuts: Iterable[str]) -> None:
        part = model.clone()
        tensors = tensors_of(part)
        for name in cuts:
            fed = ir.val(f"{name}/fed", tensors[name].dtype or ir.DataType.FLOAT)
            part.graph.inputs.append(fed)
            for node, index in tensors[name].uses():
                node.replace_input_with(index, fed)
            add_outputs(part.graph, [tensors[name]])
        remove_unused(part)
        self._session = Session(part, optimize=False)

    def run(self, feeds: Arrays, at_cuts: Arrays) -> Arrays:
        return self._session.run(feeds | {f"{name}/fed": array for name, array in at_cuts.items()})


def _avoid_saturating_kernels(model: ir.Model) -> None:
    """Without VNNI, ONNX Runtime adds products of uint8 and int8 in 16 bits. Two uint8 factors are exact."""
    places = [(node, *pair) for node in model.graph for pair in _WEIGHTS_AND_ZERO.get(node.op_type, ())]
    for node, weights_at, zero_at in places:
        weights, given = constant_of(input_of(node, weights_at)), input_of(node, zero_at)
        zero = np.zeros((), np.int8) if given is None else constant_of(given)
        # The type of what one of ONNX Runtime's own operators made shows only in its zero point.
        typed = node.inputs[0 : 3 if weights_at == 3 else 1]
        is_signed = any(value and value.dtype == ir.DataType.INT8 for value in typed)
        if weights is None or weights.dtype != np.int8 or zero is None or is_signed:
            continue
        for index, array in ((weights_at, weights), (zero_at, zero)):
            shifted = np.asarray(array.astype(np.int16) + 128, np.uint8)
            set_input(node, index, add_initializer(model.graph, f"{key(node)}/unsigned{index}", shifted))


def _peak(array: np.ndarray) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _share(actual: np.ndarray, wanted: np.ndarray, allowed: np.ndarray | float) -> float:
    """The largest difference, as a share of that allowed. What overflowed in the narrow model is skipped."""
    if actual.shape != wanted.shape:
        return np.inf
    with np.errstate(invalid="ignore"):
        shares = np.abs(actual.astype(np.float64) - wanted) / np.maximum(allowed, 1e-30)
    return float(np.nan_to_num(shares[np.isfinite(wanted)], nan=np.inf).max(initial=0))


def _verdict(name: str, shares: Mapping[str, float]) -> Check:
    for tensor, share in shares.items():
        if share > 1:
            detail = f"'{tensor}' differs by {share:.3g} times what its rounding explains."
            return Check(name=name, status="failed", detail=detail)
    return Check(name=name, status="passed", figures={"tensors": len(shares)})
