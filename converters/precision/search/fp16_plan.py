"""An FP16 plan keeps in FP32 the nodes that FP16 would break, and those that the accuracy budget needs."""

from collections.abc import Sequence

import onnx_ir as ir

from converters.data.generated import as_fed
from converters.data.synthetic_pictures import photo_like_samples
from converters.evaluate.accuracy import Baseline
from converters.evaluate.runtime import CannotRun
from converters.graph.names import key, name_of
from converters.precision.fp16.overflow import GENERATED_HEADROOM, HEADROOM, unsafe_in_fp16
from converters.precision.record import FOR_THE_BUDGET, Plan
from converters.precision.search.evaluator import RANKING_SAMPLES, PlanEvaluator
from converters.precision.statistics.gather import gather, generated_peaks
from converters.precision.statistics.plausibility import holds_raw_pixels, refuse_wrong_scale
from converters.precision.structure import activations, layers

_MOST_OBSERVED_SAMPLES = 32
_WORST_DB = -100


def safe_fp16_plan(evaluator: PlanEvaluator) -> Plan:
    model, interface, observed = evaluator.model, evaluator.interface, evaluator.observed
    peaks = observed.peaks if observed else _peaks_without_calibration(evaluator)
    generated = not observed and not evaluator.splits.samples
    unsafe = unsafe_in_fp16(model, interface, peaks, GENERATED_HEADROOM if generated else HEADROOM)
    safe = tuple(key(node) for node in model.graph if key(node) not in unsafe)
    raw_pixels = as_fed(interface) != interface and (generated or holds_raw_pixels(interface, peaks))
    return Plan(precision="fp16", fp16=safe, fp32=unsafe, raw_pixels=raw_pixels)


def _peaks_without_calibration(evaluator: PlanEvaluator) -> dict[str, float]:
    interface, given, findings = evaluator.interface, evaluator.splits.samples, evaluator.findings
    # Where the config is silent, a bundle feeds 0..255 and the user's own code may feed small values.
    scales = [interface] if as_fed(interface) == interface else [as_fed(interface), interface]
    peaks: dict[str, float] = {}
    for samples in [given[:_MOST_OBSERVED_SAMPLES]] if given else map(photo_like_samples, scales):
        try:
            if given:
                observed = next(gather(evaluator.model, interface, samples, sparse=True)).peaks
            else:
                observed = generated_peaks(evaluator.model, interface, samples)
        except CannotRun as error:
            findings.warnings.append(f"Only constants were checked for FP16 overflow. {error.cause}")
            return {}
        peaks |= {name: max(peak, peaks.get(name, 0)) for name, peak in observed.items()}
    if given:
        refuse_wrong_scale(interface, peaks, "validation.data")
    findings.facts["fp16_ranges_from"] = "validation data" if given else "generated inputs"
    return peaks


def fall_back_to_fp32(plan: Plan, evaluator: PlanEvaluator) -> Plan:
    """Over budget, the most sensitive layers go to FP32, each with the nodes between it and the next."""
    blocks = _blocks(evaluator.model.graph)

    def fallback(kept: Sequence[str]) -> Plan:
        nodes = [name for block in kept for name in blocks[block] if name not in plan.fp32]
        fp32 = plan.fp32 | dict.fromkeys(nodes, FOR_THE_BUDGET)
        return plan.replace(fp16=tuple(name for name in plan.fp16 if name not in fp32), fp32=fp32)

    def ranking(baseline: Baseline) -> list[str]:
        """By the error that each gives alone. FP16's faults are too far from linear for a gradient."""
        losses = {}
        for number, name in enumerate(blocks, start=1):
            only = fallback([other for other in blocks if other != name])
            figures = evaluator.measure(
                baseline, only, f"ranking layer {number} of {len(blocks)}", RANKING_SAMPLES
            )
            losses[name] = 10 ** (-max(baseline.worst_sqnr(figures), _WORST_DB) / 10)
        evaluator.record_sensitivity(losses)
        return sorted(blocks, key=lambda name: -losses[name])

    return evaluator.meet_budget(list(blocks), fallback, ranking)


def _blocks(graph: ir.Graph) -> dict[str, list[str]]:
    starts, live = {layer.node for layer in layers(graph)}, activations(graph)
    blocks: dict[str, list[str]] = {}
    home: dict[str, str] = {}
    for node in graph:
        sources = [home[name_of(value)] for value in node.inputs if value and name_of(value) in home]
        if key(node) in live or sources:
            block = key(node) if node in starts or not sources else sources[0]
            blocks.setdefault(block, []).append(key(node))
            home |= {name_of(value): block for value in node.outputs}
    return blocks
