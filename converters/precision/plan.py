"""The PlanPrecision stage: decides what computes in FP16 or INT8, and holds it to the accuracy budget."""

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from converters.data.generated import as_fed
from converters.data.synthetic_pictures import photo_like_samples
from converters.errors import EngineryError
from converters.evaluate.runtime import CannotRun
from converters.evaluate.splits import Splits, open_splits
from converters.findings import Findings
from converters.graph.files import load_graph
from converters.graph.interface import Interface
from converters.precision.fp16.overflow import GENERATED_HEADROOM, HEADROOM, unsafe_in_fp16
from converters.precision.quantization.qdq import has_qdq
from converters.precision.record import Plan
from converters.precision.search.evaluator import Trial
from converters.precision.search.quantized_plan import plan_int8
from converters.precision.statistics.gather import gather
from converters.precision.statistics.plausibility import holds_raw_pixels, refuse_wrong_scale
from converters.precision.statistics.tables import Statistics
from converters.precision.structure import (
    activations,
    infer_types,
    key,
    layers,
    multiply_adds,
    name_of,
    op,
    source_names,
)
from converters.settings.precision import PlanSettings, Scheme

_MOST_SEEN_SAMPLES = 32


def plan_precision(
    clean: Path, statistics: Path | None, settings: PlanSettings, scheme: Scheme, out: Path
) -> Findings:
    """`statistics` is the Calibrate stage's folder; None for a model without calibration data.

    FP32 has nothing to decide, so it is only checked, and no plan is written.
    """
    model, interface = infer_types(load_graph(clean)), Interface.beside(clean)
    findings = Findings()
    if scheme.precision == "fp32":
        with open_splits(settings, interface, None) as evidence:
            Trial(model, interface, evidence, settings.accuracy, findings).hold_as_it_is("fp32")
        return findings
    seen = Statistics.read(statistics) if statistics else None
    trained = has_qdq(model)
    if scheme.form and not (seen or settings.calibration.cache or trained):
        raise EngineryError(
            "INT8 needs to know the range of each activation, but this model has no calibration data.",
            "Set calibration.data to a few hundred typical inputs, or calibration.cache to your own cache.",
        )
    with open_splits(settings, interface, seen.samples if seen else None) as evidence:
        if evidence.shared and evidence.held_out:
            findings.warnings.append(
                f"{evidence.shared} validation samples are also calibration samples, and were left out."
            )
        plan = _fp16_plan(model, interface, seen, evidence, findings)
        trial = Trial(model, interface, evidence, settings.accuracy, findings)
        if scheme.form is None:
            plan = _hold_fp16(plan, trial)
        elif trained:
            plan = _trained_plan(plan, scheme, trial)
        else:
            needs_qdq = any(node.op_type in scheme.qdq_for for node in model.graph.all_nodes())
            form = "qdq" if needs_qdq else scheme.form
            update = {"precision": "int8", "form": form, "percentile": settings.calibration.percentile}
            plan = plan_int8(plan.model_copy(update=update), seen, statistics, settings.calibration, trial)
    names = source_names(interface, model)
    findings.facts["kept_in_fp32"] = {names[name]: reason for name, reason in plan.fp32.items()}
    plan.save(out)
    return findings


def _fp16_plan(
    model: ir.Model, interface: Interface, seen: Statistics | None, evidence: Splits, findings: Findings
) -> Plan:
    peaks = seen.peaks if seen else _peaks_without_calibration(model, interface, evidence, findings)
    generated = not seen and not evidence.samples
    unsafe = unsafe_in_fp16(model, interface, peaks, GENERATED_HEADROOM if generated else HEADROOM)
    safe = tuple(key(node) for node in model.graph if key(node) not in unsafe)
    raw_pixels = as_fed(interface) != interface and (generated or holds_raw_pixels(interface, peaks))
    return Plan(precision="fp16", fp16=safe, fp32=unsafe, raw_pixels=raw_pixels)


def _peaks_without_calibration(
    model: ir.Model, interface: Interface, evidence: Splits, findings: Findings
) -> dict[str, float]:
    # Where the config is silent, a bundle feeds 0..255 and the user's own code may feed small values.
    scales = [interface] if as_fed(interface) == interface else [as_fed(interface), interface]
    sets = [evidence.samples[:_MOST_SEEN_SAMPLES]] if evidence.samples else map(photo_like_samples, scales)
    peaks: dict[str, float] = {}
    for samples in sets:
        try:
            tensors = gather(model, interface, samples, sparse=True, allow_nan=not evidence.samples).peaks
        except CannotRun as error:
            findings.warnings.append(f"Only constants were checked for FP16 overflow. {error.cause}")
            return {}
        peaks |= {name: max(peak, peaks.get(name, 0)) for name, peak in tensors.items()}
    if evidence.samples:
        refuse_wrong_scale(interface, peaks, "validation.data")
    findings.facts["fp16_ranges_from"] = "validation data" if evidence.samples else "generated inputs"
    return peaks


def _hold_fp16(plan: Plan, trial: Trial) -> Plan:
    """Over budget, the most sensitive layers go to FP32, each with the nodes between it and the next."""
    blocks = _blocks(trial.model)

    def keeping(kept: Sequence[str]) -> Plan:
        nodes = [name for block in kept for name in blocks[block] if name not in plan.fp32]
        fp32 = plan.fp32 | dict.fromkeys(nodes, "needed for the accuracy budget")
        return plan.model_copy(
            update={"fp16": tuple(name for name in plan.fp16 if name not in fp32), "fp32": fp32}
        )

    return trial.hold(list(blocks), keeping)


def _blocks(model: ir.Model) -> dict[str, list[str]]:
    starts = {layer.node for layer in layers(model.graph)}
    live = activations(model.graph)
    blocks: dict[str, list[str]] = {}
    home: dict[str, str] = {}
    for node in model.graph:
        sources = [home[name_of(value)] for value in node.inputs if value and name_of(value) in home]
        if key(node) in live or sources:
            block = key(node) if node in starts or not sources else sources[0]
            blocks.setdefault(block, []).append(key(node))
            home |= {name_of(value): block for value in node.outputs}
    return blocks


def _trained_plan(plan: Plan, scheme: Scheme, trial: Trial) -> Plan:
    if scheme.form == "nvdla":
        raise EngineryError(
            "The model was trained with Q/DQ nodes, which NVDLA's compiler cannot read.",
            "Give NVDLA the float Caffe model.",
        )
    macs = multiply_adds(trial.model, trial.interface)
    int8 = [
        key(node)
        for node in trial.model.graph
        if key(node) in macs
        and all(value and op(value.producer()) == "DequantizeLinear" for value in node.inputs[:2])
    ]
    share = sum(macs[name] for name in int8) / max(sum(macs.values()), 1)
    trial.findings.facts |= {"method": "trained", "int8_share": round(share, 4)}
    if share < 0.5:
        trial.findings.warnings.append(
            f"The model's own Q/DQ nodes put only {share:.0%} of the multiply-adds in INT8, and none are "
            "added. To calibrate the whole model, give its float version."
        )
    trial.hold_as_it_is("int8")
    return plan.model_copy(update={"precision": "int8", "form": "qdq", "method": "trained"})
