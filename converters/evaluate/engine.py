"""This module measures a real engine on the samples that judged its plan.

An engine drops the objects under its score cut, so it is set beside the simulation at that same cut. What it
gains or loses there is added to the simulation's full figure, and that is held to the limits.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from converters import progress
from converters.data.dataset import Sample
from converters.evaluate.budget import words_for
from converters.evaluate.measurement import Measurement, rounded
from converters.evaluate.reference import Reference
from converters.findings import Check, Findings
from converters.predictor.prediction import Prediction

CHECK = "engine accuracy"

# The plan's figures have four digits.
_ROUNDING = 1e-4


def measure_engine(
    predictions: Iterable[Prediction],
    samples: Sequence[Sample],
    reference: Reference,
    planned: Mapping[str, Any],
) -> Findings:
    """There is a prediction for each sample. `planned` are the measurements of PlanPrecision."""
    measurement = Measurement(reference)
    for done, (sample, prediction) in enumerate(zip(samples, predictions, strict=True), start=1):
        measurement.add(sample, prediction)
        progress.report("measuring the engine", done, len(samples))
    metric, main = planned["metric"], planned["metric"]["name"]
    actual = rounded(measurement.values("build", metric.get("engine_cut")))
    simulated = metric["at_engine_cut"]
    gains = {name: value - simulated[name] for name, value in actual.items()}
    if source := metric.get("source", {}).get(main):
        gains["retained"] = gains[main] / source
    full = rounded(
        {name: planned["accuracy"][name] + gains[name] for name in gains if name in planned["accuracy"]}
    )
    figures: dict[str, Any] = actual | ({"retained": full["retained"]} if "retained" in full else {})
    findings = Findings(measurements={"accuracy": figures | {"simulation": simulated}})
    limits = {name: limit for name, limit in planned["limits"].items() if name in full}
    missed = [
        f"{words_for(name)} is {full[name]:.4g}, under {limit:.4g}"
        for name, limit in limits.items()
        if full[name] < limit - _ROUNDING
    ]
    if limits:
        detail = f"on {len(samples)} photos the engine's {words_for(main)} is {actual[main]:.4g}, and the "
        detail += f"simulation's {simulated[main]:.4g}." + f" So {'; '.join(missed)}." * bool(missed)
        findings.require(
            Check(name=CHECK, status="failed" if missed else "passed", detail=detail, figures=figures),
            "Don't deploy this engine. Try a higher precision, or relax `accuracy`.",
        )
    return findings
