"""Looks inside an INT8 plan: how the error grows from layer to layer, and where the ranges clip."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from converters.data.dataset import groups, read_batch
from converters.evaluate.compare import compare
from converters.evaluate.runtime import Arrays, Session
from converters.findings import Check
from converters.precision.quantization.placement import Placement, place_plan
from converters.precision.record import LayerTuning, Plan
from converters.precision.search.evaluator import Trial
from converters.precision.simulation import simulated
from converters.precision.statistics.tables import Statistics
from converters.precision.structure import layers, name_of, source_names
from converters.precision.tuning.adjustments import apply_tuning
from converters.predictor.metrics import sqnr_db

_SAMPLES = 2


def layer_errors(trial: Trial, plan: Plan) -> tuple[list[dict], Check | None]:
    """Each layer's SQNR with all the error before it, and the proof that the gains change no result."""
    exposed = trial.model.clone()
    found = layers(exposed.graph)
    results = {layer.name: name_of(layer.output) for layer in found}
    exposed.graph.outputs.extend(layer.output for layer in found if not layer.output.is_graph_output())
    feeds = [
        read_batch(group, trial.interface).feeds
        for group in groups(trial.evidence.samples[:_SAMPLES], trial.interface)
    ]

    def run(model: ir.Model) -> list[Arrays]:
        session = Session(model, optimize=False, threads=1)
        return [session.run(feed) for feed in feeds]

    gains = {name: change.lossless() for name, change in plan.tuning.items()}
    equalized = exposed.clone()
    apply_tuning(equalized, gains)
    expected, actual = run(equalized), run(simulated(exposed, plan, trial.rounded_weights))
    check = None
    if gains:
        check = compare("equalisation", zip(run(trial.model), expected, strict=True), tolerance=1e-3)
    int8 = {layer.name for layer in place_plan(exposed.graph, plan).layers}
    names = source_names(trial.interface, trial.model)
    table = [
        {
            "layer": names[name],
            "sqnr_db": round(
                sqnr_db((want[result], got[result]) for want, got in zip(expected, actual, strict=True)), 2
            ),
            "precision": "int8" if name in int8 else "fp32" if name in plan.fp32 else "fp16",
        }
        for name, result in results.items()
    ]
    return table, check


def range_table(
    plan: Plan, placement: Placement, statistics: Statistics, names: Mapping[str, str]
) -> list[dict]:
    """For the input of each INT8 layer: its largest value, after any gains, and where it is clipped."""
    table = {}
    for layer in placement.layers:
        name = name_of(layer.input)
        if seen := statistics.tensors.get(name):
            change = plan.tuning.get(layer.name, LayerTuning())
            gains = np.array(change.input_gains or (1,))
            table[name] = {
                "layer": names[name],
                "max": float((seen.peaks * gains).max()),
                "clip": plan.ranges[name] + change.input_shift,
            }
    return list(table.values())
