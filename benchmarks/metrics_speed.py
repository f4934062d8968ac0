"""What measuring a build costs, beside plain inference on the same photos. Both are in CPU time.

    python -m benchmarks.metrics_speed CORPUS/coco MODEL.onnx... [--photos N]

Plain inference reads each photo and runs the build's simulation, at the engine's own score cut. Measuring
does that at a cut of 0.001, and adds the comparison of the outputs, the metric and its interval. The float
model's own pass, made once for all builds, also reads the labels and stores its results.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.metrics_models import cleaned, yolo_set
from converters.data.dataset import open_samples
from converters.data.parallel import over_batches
from converters.evaluate.reference import open_reference
from converters.evaluate.runtime import Session
from converters.evaluate.simulation import Simulation
from converters.evaluate.source import measure_source
from converters.evaluate.splits import Splits
from converters.findings import Findings
from converters.graph.files import load_graph
from converters.graph.interface import Interface
from converters.graph.shapes import infer_shapes
from converters.heads.nms.node import find_nms, with_score_threshold
from converters.precision.search.evaluator import PlanEvaluator
from converters.precision.search.fp16_plan import safe_fp16_plan
from converters.settings.precision import Accuracy, MeasureSettings, Validation


def seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def compare(source: Path, coco: Path, photos: int | None, folder: Path) -> None:
    clean = cleaned(source, folder / "model")
    model, interface = infer_shapes(load_graph(clean)), Interface.beside(clean)
    data = yolo_set(coco, interface.task, folder / "set", photos)
    settings = MeasureSettings(validation=Validation(data=data))
    measured = {"float model": seconds(lambda: measure_source(clean, settings, folder))}
    with open_samples(data, interface, "val") as samples, open_reference(folder) as reference:

        def infer(session: Session) -> None:
            for _ in over_batches(lambda batch: session.run(batch.feeds), samples, interface, "running"):
                pass

        splits, findings = Splits(samples, len(samples)), Findings()
        evaluator = PlanEvaluator(model, interface, None, splits, Accuracy(), findings, reference)
        plan = safe_fp16_plan(evaluator)
        measured["FP16 build"] = seconds(lambda: evaluator.meet_budget((), lambda _: plan, lambda _: ()))
        own = find_nms(model)
        quick = with_score_threshold(model, own.nms.score_threshold) if own else model  # as measuring has it
        plain = {
            "float model": seconds(lambda: infer(Session(quick, threads=1))),
            "FP16 build": seconds(lambda: infer(Simulation(quick, plan))),
        }
    name = findings.measurements["metric"]["name"]
    print(f"{source.name}, {len(samples)} photos, {name} {findings.measurements['accuracy'][name]}")
    for what, cost in measured.items():
        print(f"  {what}: {cost:.1f} s against {plain[what]:.1f} s, {cost / plain[what]:.2f} times")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coco", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--photos", type=int)
    options = parser.parse_args()
    for source in options.models:
        with tempfile.TemporaryDirectory() as folder:
            compare(source, options.coco, options.photos, Path(folder))


if __name__ == "__main__":
    main()
