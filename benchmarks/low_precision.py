"""Default INT8 and FP8 builds for TensorRT-RTX, beside NVIDIA's ModelOpt on the same calibration photos.

    python -m benchmarks.low_precision CORPUS FOLDER --python VISION [--modelopt PYTHON] [--only NAME ...]

A NAME is a model with a precision, such as deit_tiny/fp8. Our time is that of the whole build from the clean
graph on, and ModelOpt's that of its quantization alone. A classifier's Q/DQ graph then runs in ONNX Runtime
on 500 photos that neither side has seen. A detector's mAP is that of `enginery build` on 128 labelled ones.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import yaml

from benchmarks.metrics_models import yolo_set
from converters.data.dataset import open_samples
from converters.data.parallel import over_batches
from converters.evaluate.runtime import Session
from converters.graph.files import load_graph
from converters.graph.interface import Interface
from converters.graph.shapes import infer_shapes
from converters.predictor.metrics import sqnr_db

CLASSIFIERS = {
    "mobilenetv3": "mobilenetv3_large_100.ra_in1k",
    "efficientnet_b0": "efficientnet_b0.ra_in1k",
    "deit_tiny": "deit_tiny_patch16_224.fb_in1k",
    "convnext_atto": "convnext_atto.d2_in1k",
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
}
DETECTORS = {
    "yolov5n": ("yolov5n_fp16", "detect", "yolov5"),
    "yolo11n": ("yolo11n_dynamic_int8", "detect", "yolov8"),
    "yolov8n_seg": ("yolov8n_seg_dynamic_int8", "segment", "yolov8"),
}
BUILDS = [f"{name}/int8" for name in (*DETECTORS, *CLASSIFIERS)] + [
    f"{name}/fp8" for name in list(CLASSIFIERS)[:4]
]
MODELOPT = """
import sys, numpy
from modelopt.onnx.quantization import quantize
graph, mode, data, out = sys.argv[1:]
quantize(graph, mode, numpy.load(data), calibration_eps=["cpu"], output_path=out, high_precision_dtype="fp32")
"""


def timed(*command: object, cwd: Path) -> float:
    started = time.monotonic()
    with (cwd / "log").open("a") as log:
        subprocess.run(list(map(str, command)), cwd=cwd, check=True, stdout=log, stderr=log)
    return time.monotonic() - started


def build(folder: Path, model: dict, *options: str) -> float:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "enginery.yaml").write_text(yaml.safe_dump({"models": {"m": model}}))
    enginery = Path(sys.executable).with_name("enginery")
    return timed(enginery, "build", "--config", "enginery.yaml", "--store", "store", *options, cwd=folder)


def settings_of(name: str, corpus: Path, python: str, folder: Path) -> dict:
    if name in CLASSIFIERS:
        source = {"name": f"timm:{CLASSIFIERS[name]}", "python": python}
        return {"source": source, "calibration": {"data": str(corpus / "images/calibration")}}
    file, task, head = DETECTORS[name]
    shutil.rmtree(folder / "set", ignore_errors=True)
    return {
        "source": str(corpus / f"vision/{file}.onnx"),
        "task": task,
        "detection": {"head": head},
        "calibration": {"data": str(corpus / "coco/yolo/images/train2017")},
        "validation": {"data": str(yolo_set(corpus / "coco", task, folder / "set"))},
    }


def over_photos(photos: Path, interface: Interface, work) -> np.ndarray:
    with open_samples(photos, interface) as samples:
        return np.concatenate(list(over_batches(work, samples, interface, "running")))


def logits_of(graph: Path, photos: Path, interface: Interface, optimize: bool = False) -> np.ndarray:
    session = Session(infer_shapes(load_graph(graph)), optimize=optimize, threads=1)
    return over_photos(photos, interface, lambda batch: next(iter(session.run(batch.feeds).values())))


def reported(folder: Path) -> tuple[dict, Path]:
    (entry,) = json.loads((folder / "out/report.json").read_text())["builds"]
    return entry["figures"], folder / "out" / entry["folder"]


def row(name: str, precision: str, options: argparse.Namespace) -> str:
    folder, photos = options.folder / f"{name}-{precision}", options.corpus / "images/validation"
    model = settings_of(name, options.corpus, options.python, folder) | {"precision": precision}
    build(folder, model, "--until", "CleanOnnx")
    seconds = build(folder, model)
    figures, home = reported(folder)
    manifest = json.loads((home / "manifest.json").read_text())
    ends = {key: manifest["interface"][key] for key in ("inputs", "outputs", "axes")}
    facts, interface = manifest["facts"]["plan"], Interface(framework="onnx", **ends)
    if name in CLASSIFIERS:
        exact = logits_of(folder / "out/m/clean.onnx", photos, interface, optimize=True)

    def accuracy(graph: Path, measured: dict) -> str:
        if name in DETECTORS:
            return f"{measured['map'] / figures['source']['map']:.1%} of the mAP"
        got = logits_of(graph, photos, interface)
        return f"{(got.argmax(1) == exact.argmax(1)).mean():.1%}, {sqnr_db([(exact, got)]):.1f} dB"

    cells = [f"{name}, {precision.upper()}", accuracy(home / "model.onnx", figures)]
    cells += [f"{facts[f'{precision}_share']:.1%}", f"{facts['estimated_latency']:.2f}", f"{seconds:.0f} s"]
    if options.modelopt:
        raw, theirs = folder / "raw", folder / "modelopt"
        build(raw, {"source": model["source"]}, "--until", "CleanOnnx")
        data = Path(model["calibration"]["data"])
        np.save(
            raw / "data.npy", over_photos(data, interface, lambda batch: next(iter(batch.feeds.values())))
        )
        graph = raw / "quantized.onnx"
        taken = timed(
            options.modelopt, "-c", MODELOPT, "out/m/clean.onnx", precision, "data.npy", graph, cwd=raw
        )
        (raw / "data.npy").unlink()
        if name in DETECTORS:
            given = {"source": str(graph), "preprocess": ends["inputs"][0]["preprocess"], "precision": "fp32"}
            given |= {"labels": list(manifest["labels"]), "accuracy": {"map": 0, "mask_map": 0}}
            build(theirs, model | given, "--until", "PlanPrecision")
        cells += [accuracy(graph, reported(theirs)[0] if name in DETECTORS else {}), f"{taken:.0f} s"]
        cells.append(f"{seconds / taken:.2f}×")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=lambda path: Path(path).absolute())
    parser.add_argument("folder", type=lambda path: Path(path).absolute())
    parser.add_argument("--python", required=True)
    parser.add_argument("--modelopt", metavar="PYTHON", help="an interpreter that has nvidia-modelopt[onnx]")
    parser.add_argument("--only", nargs="+", metavar="NAME", choices=BUILDS, default=BUILDS)
    options = parser.parse_args()
    columns = ("Build", "Ours", "Quantized", "Estimated latency", "Time", "ModelOpt", "Its time", "Ratio")
    print(f"| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|")
    for name in options.only:
        print(row(*name.split("/"), options), flush=True)


if __name__ == "__main__":
    main()
