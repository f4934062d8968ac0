"""Our INT8 on a real TensorRT, beside TensorRT's own calibrators and beside our simulation of it.

    python -m benchmarks.int8_tensorrt IMAGES FOLDER --python /path/to/python-with-tensorrt

IMAGES holds `calibration/` and `validation/`, whose file names start with the ImageNet class. It needs a
GPU and TensorRT 8.x. FOLDER keeps the graphs, engines and timing caches.
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.imagenet import INTERFACE, NETWORKS, clean_graph
from converters.data.dataset import Sample, open_samples
from converters.data.parallel import over_batches
from converters.evaluate.runtime import Session
from converters.graph.files import load_graph, save_graph
from converters.precision.apply import apply_plan
from converters.precision.calibrate import calibrate
from converters.precision.plan import plan_precision
from converters.precision.quantization.cache import cache_text
from converters.precision.record import Plan
from converters.precision.simulation import simulated
from converters.predictor.metrics import sqnr_db
from converters.settings.precision import CalibrateSettings, Calibration, PlanSettings, Scheme

FORMS = ("cache", "qdq")
PEERS = ("entropy", "minmax")


def on_device(python: str, *arguments: object) -> str:
    command = [python, str(Path(__file__).with_name("int8_tensorrt_device.py")), *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def prepare(clean: Path, data: Path) -> dict[str, dict]:
    """Writes our graph for each form, with default settings. Returns each plan's facts."""
    folder, facts = clean.parent, {}
    (folder / "statistics").mkdir(exist_ok=True)
    calibrate(clean, CalibrateSettings(calibration=Calibration(data=data)), folder / "statistics")
    for form in FORMS:
        (folder / form).mkdir(exist_ok=True)
        settings, scheme = (
            PlanSettings(calibration=Calibration(data=data)),
            Scheme(precision="int8", form=form),
        )
        facts[form] = plan_precision(clean, folder / "statistics", settings, scheme, folder / form).facts
        model, plan = load_graph(clean), Plan.load(folder / form)
        apply_plan(model, plan, typed=False)
        save_graph(model, folder / form / "model.onnx")
        if form == "cache":
            (folder / form / "scales").write_text(cache_text(model, plan, ()).partition("\n")[2])
    return facts


def logits(session: Session, samples: list[Sample]) -> np.ndarray:
    run = over_batches(lambda batch: session.run(batch.feeds)["logits"], samples, INTERFACE, "running")
    return np.concatenate(list(run))


def build_all(clean: Path, images: Path, python: str, validation: list[Sample]) -> tuple[dict, dict]:
    """Builds every engine of one network. Returns the plans' facts, and the logits computed on the CPU."""
    folder = clean.parent
    with ThreadPoolExecutor(4) as pool:
        # The other two implicit engines start from this one's timing cache, so all get the same kernels.
        first = pool.submit(on_device, python, "build", folder, "minmax")
        facts = prepare(clean, images / "calibration")
        builds = [pool.submit(on_device, python, "build", folder, "qdq")]
        model = load_graph(clean)
        computed = {"fp32": logits(Session(clean, threads=1), validation)}
        for form in FORMS:
            variant = simulated(model, Plan.load(folder / form))
            computed[form] = logits(Session(variant, optimize=False, threads=1), validation)
        first.result()
        builds += [pool.submit(on_device, python, "build", folder, kind) for kind in ("entropy", "cache")]
        for build in builds:
            build.result()
    return facts, computed


def show(folder: Path, python: str, facts: dict, computed: dict, labels: np.ndarray) -> None:
    latency = json.loads(on_device(python, "run", folder, *PEERS, *FORMS))
    fp32 = computed["fp32"]
    print(f"\n{folder.name}: FP32 top-1 {(fp32.argmax(1) == labels).mean():.1%} on {len(labels)} images")
    print(
        "| Ranges | Top-1 | Agreement | SQNR (dB) | Simulated | Latency (ms) | To the faster peer | In INT8 |"
    )
    for kind in (*PEERS, *FORMS):
        got = np.load(folder / f"{kind}.npy")
        ours = kind in FORMS
        cells = (
            f"Enginery, {kind} ({facts[kind]['method']})" if ours else f"TensorRT {kind}",
            f"{(got.argmax(1) == labels).mean():.1%}",
            f"{(got.argmax(1) == fp32.argmax(1)).mean():.1%}",
            f"{sqnr_db([(fp32, got)]):.1f}",
            f"{sqnr_db([(fp32, computed[kind])]):.1f}" if ours else "",
            f"{latency[kind]:.3f}",
            f"{latency[kind] / min(latency[peer] for peer in PEERS):.2f}×",
            f"{facts[kind]['int8_share']:.2%}" if ours else "",
        )
        print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("images", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python", default=sys.executable)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for part in ("calibration", "validation"):
        with open_samples(options.images / part, INTERFACE) as samples:
            feeds = over_batches(lambda batch: batch.feeds["image"], samples, INTERFACE, "decoding")
            np.save(options.folder / f"{part}.npy", np.concatenate(list(feeds)))
    labels = np.array([int(Path(sample.name).name.split("_")[0]) for sample in samples])

    def build(network: str) -> tuple[dict, dict]:
        return build_all(clean_graph(network, options.folder), options.images, options.python, samples)

    with ThreadPoolExecutor(len(NETWORKS)) as pool:
        built = list(pool.map(build, NETWORKS))
    for network, (facts, computed) in zip(NETWORKS, built, strict=True):
        show(options.folder / network, options.python, facts, computed, labels)


if __name__ == "__main__":
    main()
