"""A plan can take its ranges from the user's own calibration cache, which is checked against the graph."""

from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from converters.data.generated import as_fed
from converters.data.recorded import generated_samples
from converters.errors import EngineryError, first_few, suggest
from converters.evaluate.accuracy import Baseline
from converters.evaluate.simulation import Simulation
from converters.graph.interface import Interface
from converters.graph.names import key, name_of
from converters.graph.structure import sole_reader
from converters.precision.quantization.cache import read_cache
from converters.precision.quantization.exclusions import on_unlike_parts
from converters.precision.quantization.placement import place, range_source, ranges_needed
from converters.precision.quantization.shared_ranges import with_wholes_ranges
from converters.precision.record import Plan
from converters.precision.search.evaluator import PlanEvaluator
from converters.precision.statistics.plausibility import holds_raw_pixels
from converters.precision.structure import activations

# No method clips harder, or overshoots further, than this.
_PLAUSIBLE = (1 / 100, 8)
_SHOWN = 5
# Under the default budget, since generated inputs are unlike those that the cache was made from.
_COLLAPSED_DB = 6


def plan_from_cache(path: Path, base: Plan, measured: Plan | None, evaluator: PlanEvaluator) -> Plan:
    """`measured` is a min-max plan, where there is data to fill the cache's gaps and to check it by."""
    assert base.form
    model, interface, findings = evaluator.model, evaluator.interface, evaluator.findings
    cached = read_cache(path)
    tensors = activations(model.graph)
    ranges = _matched(cached, tensors, interface)
    ranges |= _across_folded_preprocess(ranges, tensors, interface)
    placement = place(model.graph, base.form, base.in_float)
    needed = list(dict.fromkeys(name_of(layer.input) for layer in placement.layers))
    absent = [name for name in needed if name not in ranges]
    if 2 * len(absent) > len(needed):
        raise EngineryError(
            f"The cache '{path.name}' is not for this graph: it has no scale for {len(absent)} of the "
            f"{len(needed)} tensors that {base.number_format.title} layers read, such as '{absent[0]}'. "
            + suggest(absent[0], cached, _SHOWN),
            "Use the cache that was made for this model, or give calibration.data in its place.",
        )
    known = {*tensors, *interface.layers}
    if strangers := [name for name in cached if name not in known and not name.startswith("(Unnamed")]:
        findings.warnings.append(f"The cache names tensors that the graph lacks: {_some(strangers)}.")
    in_float = dict(base.in_float)
    if measured:
        low, high = _PLAUSIBLE
        seen = measured.ranges
        used = [name_of(range_source(layer, base.form)) for layer in placement.layers]
        ratios = {name: ranges[name] / seen[name] for name in used if name in ranges and seen.get(name)}
        if odd := [name for name, ratio in ratios.items() if not low <= ratio <= high]:
            findings.warnings.append(f"The cache's ranges are far from those of the data for {_some(odd)}.")
        if absent:
            findings.warnings.append(f"The cache has no scale for {_some(absent)}, so the data gave them.")
        ranges = seen | ranges
    else:
        needs = {layer.name: ranges_needed(layer, base.form) for layer in placement.layers}
        gaps = {layer: [name for name in names if name not in ranges] for layer, names in needs.items()}
        if lacking := list(dict.fromkeys(name for names in gaps.values() for name in names)):
            findings.warnings.append(
                f"The cache has no scale for {_some(lacking)}, so the layers that need one stay in float."
            )
        in_float |= {
            layer: f"the cache has no scale for '{names[0]}'" for layer, names in gaps.items() if names
        }
    if base.form == "cache":
        in_float = on_unlike_parts(model.graph, ranges) | in_float
        ranges = with_wholes_ranges(model.graph, ranges)
    raw_pixels = holds_raw_pixels(interface, ranges)
    return base.replace(method="cache", ranges=ranges, in_float=in_float, raw_pixels=raw_pixels)


def refuse_collapse(plan: Plan, evaluator: PlanEvaluator) -> None:
    """Generated inputs prove no accuracy, but where their range is right they show a collapse."""
    interface = as_fed(evaluator.interface, plan.ranges)
    if evaluator.budget.sqnr_db == 0 or not all(s.preprocess or s.range for s in interface.inputs):
        return
    try:
        baseline = Baseline(evaluator.model, interface, generated_samples(interface, 2))
        sqnr = baseline.figures(Simulation(baseline.model, plan), "trying the cache").logit_sqnr_db
    except EngineryError:  # a plugin, or a NaN that real inputs may never give
        return
    if sqnr is not None and sqnr < _COLLAPSED_DB:
        raise EngineryError(
            f"With this cache, {plan.number_format.title} has an SQNR of {sqnr:.1f} dB on generated inputs. "
            "It was made for other weights, tuned ones included, or for other preprocessing.",
            "Give calibration.data in its place. If the cache is right, set validation.data to prove that.",
        )


def _matched(
    cached: Mapping[str, float], tensors: Mapping[str, ir.Value], interface: Interface
) -> dict[str, float]:
    """The cache's ranges under the clean graph's names.

    A cache that names layers which cleanup fused was made before the fusion. There a Conv's name holds the
    values before BatchNorm, and here those after it, so each tensor takes the last layer that it holds.
    """
    ranges = {name: cached[name] for name in tensors if name in cached}
    last = {tensor: layer for layer, tensor in interface.layers.items()}
    return ranges | {
        tensor: cached[layer]
        for tensor, layer in last.items()
        if layer in cached and tensor in tensors and layer not in tensors
    }


def _across_folded_preprocess(
    ranges: Mapping[str, float], tensors: Mapping[str, ir.Value], interface: Interface
) -> dict[str, float]:
    """The source model's input was normalised, where this graph's is pixels."""
    moved: dict[str, float] = {}
    for spec in interface.inputs:
        if spec.preprocess and spec.preprocess.fold and spec.name in ranges:
            value = tensors[spec.name]
            while (node := sole_reader(value)) and key(node).startswith("preprocess/"):
                value = node.outputs[0]
            if name_of(value) not in ranges:
                moved |= {name_of(value): ranges[spec.name], spec.name: 255.0}
    return moved


def _some(names: list[str]) -> str:
    return first_few((f"'{name}'" for name in names), _SHOWN)
