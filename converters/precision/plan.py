"""The PlanPrecision stage decides the precision of every layer, and holds the result to the accuracy budget.

Every plan starts as an FP16 plan, which knows the nodes that FP16 would break. For a quantized precision
it then gets a range for each tensor, from the statistics that the Calibrate stage observed. Each candidate
plan is simulated and compared with FP32. If the best one misses the budget, a sensitivity analysis ranks
the layers, and the most sensitive fall back to a higher precision.
"""

import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from converters.errors import EngineryError
from converters.evaluate.reference import open_reference, with_folder_labels
from converters.evaluate.source import measure_source
from converters.evaluate.splits import open_splits
from converters.findings import Findings
from converters.graph.files import load_graph
from converters.graph.interface import Interface
from converters.graph.shapes import infer_shapes
from converters.precision.formats.table import FORMATS
from converters.precision.quantization.qdq import has_qdq
from converters.precision.search.evaluator import PlanEvaluator
from converters.precision.search.fp16_plan import fall_back_to_fp32, safe_fp16_plan
from converters.precision.search.quantized_plan import quantized_plan, trained_plan
from converters.precision.statistics.tables import Statistics
from converters.settings.precision import MeasureSettings, PlanSettings, Scheme


def plan_precision(
    clean: Path,
    statistics: Path | None,
    settings: PlanSettings,
    scheme: Scheme,
    out: Path,
    measured: Path | None = None,
) -> Findings:
    """`statistics` is the Calibrate stage's folder; None for a model without calibration data.

    `measured` is the MeasureSource stage's folder. Without it, the float model is measured here.
    FP32 has nothing to decide, so it is only checked, and no plan is written.
    """
    model, interface, findings = infer_shapes(load_graph(clean)), Interface.beside(clean), Findings()
    observed = Statistics.read(statistics) if statistics and scheme.precision != "fp32" else None
    fmt, trained = FORMATS.get(scheme.precision), has_qdq(model)
    if fmt and not (observed or settings.calibration.cache or trained):
        raise EngineryError(
            f"{fmt.title} needs to know the range of each activation, "
            "but this model has no calibration data.",
            "Set calibration.data to a few hundred typical inputs, or calibration.cache to your own cache.",
        )
    calibrated = observed.samples if observed else None
    with ExitStack() as stack:
        splits = stack.enter_context(open_splits(settings, interface, calibrated, fitted=fmt is not None))
        if splits.samples and not measured:
            measured = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="enginery-")))
            findings.extend(measure_source(clean, MeasureSettings.for_plans(settings), measured))
        reference = stack.enter_context(open_reference(measured)) if measured else None
        if reference:
            splits = replace(splits, samples=with_folder_labels(splits.samples, reference.summary.folders))
        evaluator = PlanEvaluator(model, interface, observed, splits, settings.accuracy, findings, reference)
        if scheme.precision == "fp32":
            evaluator.check_without_plan(trained=False)
            evaluator.save_judged(out)
            return findings
        if splits.shared and splits.held_out:
            findings.warnings.append(
                f"{splits.shared} validation samples are also calibration samples, and were left out."
            )
        plan = safe_fp16_plan(evaluator)
        if fmt is None:
            plan = fall_back_to_fp32(plan, evaluator)
        elif trained:
            plan = trained_plan(plan, scheme, evaluator)
        else:
            plan = quantized_plan(plan, scheme, settings.calibration, statistics, evaluator)
    findings.facts["kept_in_fp32"] = evaluator.by_source_name(plan.fp32)
    plan.save(out)
    evaluator.save_judged(out)
    return findings
