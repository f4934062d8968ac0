"""Builds, runs and checks the product's own kits on a real GPU with classic TensorRT.

    python -m benchmarks.gpu_kits write FOLDER --corpus CORPUS [--only NAME ...]   # anywhere
    python3 benchmarks/gpu_kits.py run FOLDER [--only NAME ...]                    # by the GPU

A NAME is a model, or one build such as ssdlite/server-fp32. `write` leaves kits under FOLDER/out.
`run` needs only that folder and this file. It runs one build at a time, since builds that share a GPU
gain nothing, and adds each result to FOLDER/results.json as it comes. It fails unless every check
passes, and an engine with spoilt scales fails its check. Some kits are built twice, without and with
their timing cache, and their rows give the ratio.
"""

import argparse
import hashlib
import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

TIMED = ("resnet50/server-fp16", "resnet50/server-int8", "onet/server-int8", "ssdlite/server-fp32")
SOUND, SPOILT = "onet/server-int8", "onet/spoilt-int8"
TIMINGS = "result/timing.cache"
PRECISIONS = ("fp32", "fp16", "int8")  # each times the kernels of the one before, and its own

# TensorRT fuses these into one node that needs scratch memory.
SCATTER = """<ir_version: 8, opset_import: ["": 13]>
scatter (float[1,16,256,256] x) => (float[1,256,256] y) <int64[1,2] place = {0, 3}> {
    mean = ReduceMean <axes = [1], keepdims = 0> (x)
    scattered = ScatterND (x, place, mean)
    soft = Softmax <axis = 1> (scattered)
    turned = Transpose <perm = [0,1,3,2]> (soft)
    product = Mul (turned, scattered)
    y = ReduceMean <axes = [1], keepdims = 0> (product)
}"""

# The cache leaves the three middle layers in float. TensorRT 8.5 fuses each SiLU into its convolution.
SILUS = """(float[32,80,20,20] x) => (float[32,80,20,20] y) {
    a = Conv(x, mix)
    b = Conv<group=80, pads=[1,1,1,1]>(a, deep) b1 = Sigmoid(b) b2 = Mul(b, b1)
    c = Conv<group=80, pads=[1,1,1,1]>(b2, deep) c1 = Sigmoid(c) c2 = Mul(c, c1)
    d = Conv<pads=[3,3,3,3]>(c2, wide) d1 = Sigmoid(d) d2 = Mul(d, d1)
    e0 = Conv<group=80, pads=[1,1,1,1]>(d2, deep) e = Add(e0, d2) e1 = Sigmoid(e) e2 = Mul(e, e1)
    f = Conv(e2, mix)
    y = Conv(f, mix)
}"""
SILU_RANGES = {"x": 5, "a": 6, "b": 8, "b1": 1, "b2": 8, "e2": 8, "f": 4, "y": 4}

CONFIG = """
models:
  resnet50:
    source: resnet50.onnx
    batch: 16
    preprocess:
      resize: crop
      crop_ratio: 0.95
      filter: bicubic
      mean: [123.675, 116.28, 103.53]
      std: [58.395, 57.12, 57.375]
    calibration: {{data: {corpus}/images/calibration}}
    precision: [fp32, fp16, int8]
    targets: server
  ssdlite:
    source: {ssdlite}
    batch: {{min: 1, max: 2}}
    validation: {{data: {corpus}/images/scenes}}
    targets: server
  yuface: &yuface
    source:
      path: {corpus}/caffe/trained/yufacedetect_v1/deploy.prototxt
      weights: {corpus}/caffe/trained/yufacedetect_v1/weights.caffemodel
    batch: {{min: 1, max: 2}}
    preprocess: {{color: bgr, mean: [104, 117, 123]}}
    calibration: {{data: {corpus}/images/scenes}}
    targets: server
  yuface_qdq: {{<<: *yuface, precision: int8, targets: explicit}}
  torchvision: &own_nms
    source: torchvision.onnx
    batch: {{min: 1, max: 2}}
    validation: {{data: noise.npy}}
    precision: [fp32, fp16]
    targets: cublas
  ultralytics: {{<<: *own_nms, source: ultralytics.onnx, precision: fp32}}
  mmdeploy: {{<<: *own_nms, source: mmdeploy.onnx, precision: fp32}}
  own_crowd: {{<<: *own_nms, source: own_crowd.onnx, validation: {{data: own_crowd.npy}}}}
  crowd: &crowd
    source: crowd.onnx
    batch: {{min: 1, max: 3}}
    validation: {{data: crowd.npz}}
    precision: [fp32, fp16]
    targets: plain
  sparse: {{<<: *crowd, validation: {{data: sparse.npz}}, precision: fp32, targets: [plain, server]}}
  baked_batch:
    source: baked_batch.onnx
    batch: {{min: 1, max: 2}}
    targets: server
  onet:
    source:
      path: {corpus}/caffe/trained/mtcnn_onet/deploy.prototxt
      weights: {corpus}/caffe/trained/mtcnn_onet/weights.caffemodel
    batch: {{min: 1, max: 4}}
    preprocess: {{mean: 127.5, std: 128}}
    calibration: {{data: {corpus}/images/calibration}}
    precision: int8
    targets: server
  raw_segmenter:
    source: {corpus}/vision/yolov8n_seg_dynamic_int8.onnx
    task: raw
    inputs: {{images: {{shape: [3, 320, 320]}}}}
    batch: 32
    preprocess: {{resize: letterbox, std: 255}}
    calibration: {{data: {corpus}/coco/yolo/images/train2017}}
    precision: int8
    targets: pruned
  silus:
    source: silus.onnx
    calibration: {{cache: silus.cache}}
    validation: {{data: silus.npy}}
    precision: int8
    targets: pruned
  scatter:
    source: scatter.onnx
    targets: cramped
targets:
  server: {{tensorrt: "{tensorrt}", local: false, tactic_sources: edge_mask_convolutions}}
  explicit: {{tensorrt: "{tensorrt}", local: false, tactic_sources: edge_mask_convolutions, int8: qdq}}
  cublas: {{tensorrt: "{tensorrt}", local: false, tactic_sources: [cublas, cublas_lt]}}
  plain: {{tensorrt: "{tensorrt}", local: false, tactic_sources: [cublas, cublas_lt], nms: plain}}
  pruned:
    tensorrt: "{tensorrt}"
    local: false
    tactic_sources: [cublas, edge_mask_convolutions]
    optimization_level: 2
  cramped: {{tensorrt: "{tensorrt}", local: false, tactic_sources: edge_mask_convolutions, workspace: 1MiB}}
"""


def write_crowds(folder: Path) -> None:
    """NMS alone, appended and as a model's own, with clusters of boxes that need every score looked at."""
    import numpy as np

    from converters.graph.files import save_graph
    from converters.heads.nms.rules import Nms
    from tests.converters.cleanup.graphs import write_graph
    from tests.converters.heads.test_nms import clusters, model_with

    anchors, classes = 6000, 4
    nms = Nms(score_threshold=0.001, iou_threshold=0.5, max_detections=100)
    save_graph(model_with(nms, 13, (anchors, 4), classes), folder / "crowd.onnx")
    scenes = [clusters(np.random.default_rng(seed), anchors, classes) for seed in range(4)]
    # Each scene's second image has tied scores, whose order TensorRT's TopK leaves open.
    boxes, scores = (np.concatenate([scene[name][::2] for scene in scenes]) for name in ("boxes", "scores"))
    np.savez(folder / "crowd.npz", boxes=boxes, scores=scores)
    np.savez(folder / "sparse.npz", boxes=boxes[1::2], scores=scores[1::2])
    np.save(folder / "own_crowd.npy", np.concatenate([boxes, scores], 2))
    text = f"""(float[1,{anchors},{4 + classes}] x) => (int64[] y) {{
        b, t = Split<axis=2>(x, parts) s = Transpose<perm=[0,2,1]>(t)
        y = NonMaxSuppression(b, s, most, iou, score)
    }}"""
    limits = {"most": [30], "iou": np.float32([0.5]), "score": np.float32([0.001])}
    write_graph(folder / "own_crowd.onnx", text, parts=[4, classes], **limits)


def write_silus(folder: Path) -> None:
    import numpy as np

    from converters.precision.quantization.cache import write_cache
    from tests.converters.cleanup.graphs import write_graph

    rng = np.random.default_rng(0)
    shapes = {"mix": (80, 80, 1, 1), "deep": (80, 1, 3, 3), "wide": (80, 80, 7, 7)}
    weights = {name: rng.normal(0, np.prod(shape[1:]) ** -0.5, shape) for name, shape in shapes.items()}
    write_graph(folder / "silus.onnx", SILUS, **{name: np.float32(each) for name, each in weights.items()})
    (folder / "silus.cache").write_text(write_cache(SILU_RANGES, (8, 5)))
    np.save(folder / "silus.npy", np.float32(rng.normal(size=(32, 80, 20, 20))))


def write(folder: Path, corpus: Path, tensorrt: str, only: list) -> int:
    import numpy as np
    import onnx

    from tests.converters.cleanup.case_c import write_case_c

    folder.mkdir(parents=True, exist_ok=True)
    models = sorted({name.partition("/")[0] for name in only})
    if (not models or "resnet50" in models) and not (folder / "resnet50.onnx").exists():
        subprocess.run([sys.executable, "-m", "benchmarks.resnets", str(folder), "resnet50"], check=True)
    subprocess.run([sys.executable, "-m", "tests.converters.cleanup.nms_exports", str(folder)], check=True)
    np.save(folder / "noise.npy", np.random.default_rng(0).normal(0, 10, (8, 3, 32, 32)))
    write_crowds(folder)
    write_silus(folder)
    write_case_c(folder / "baked_batch.onnx")
    onnx.save(onnx.parser.parse_model(SCATTER), folder / "scatter.onnx")
    ssdlite = next((corpus / "tensorflow/ssdlite_pedestrian").glob("*.pb"))
    (folder / "enginery.yaml").write_text(CONFIG.format(corpus=corpus, ssdlite=ssdlite, tensorrt=tensorrt))
    paths = ["--config", "enginery.yaml", "--out", "out", "--store", "store"]
    paths += [word for model in models for word in ("--model", model)]
    return subprocess.call(
        [str(Path(sys.executable).with_name("enginery")), "build", *paths], cwd=str(folder)
    )


def run_kit(kit: Path, timeout: float) -> dict:
    command = [sys.executable, str(kit / "build.py"), "--timeout", str(timeout)]
    status = subprocess.call(command, stdout=subprocess.DEVNULL)
    result = {path.stem: json.loads(path.read_text()) for path in (kit / "result").glob("*.json")}
    if status and "check" not in result:
        said = (kit / "result/build.log").read_text(errors="replace").strip().splitlines()
        result.setdefault("failure", {"cause": said[-1] if said else f"status {status}"})
    return result


def run_with_timings(kit: Path, earlier: "Path | None", timeout: float) -> dict:
    """Kits hand their timing cache on, as they would through the store."""
    if earlier and not (kit / TIMINGS).exists():
        (kit / "result").mkdir(exist_ok=True)
        shutil.copyfile(str(earlier), str(kit / TIMINGS))
    return run_kit(kit, timeout)


def time_rebuild(kit: Path, timeout: float) -> dict:
    """The result of a second build, with the seconds that the first took without a timing cache."""
    shutil.rmtree(str(kit / "result"), ignore_errors=True)
    cold = run_kit(kit, timeout)
    if "engine" not in cold:
        return cold
    return dict(run_kit(kit, timeout), cold_seconds=cold["engine"]["measured"]["seconds"])


def spoil(kit: Path) -> Path:
    """A copy of an INT8 kit in which every range is far too narrow."""
    copy = kit.parent.with_name("spoilt-int8") / "kit"
    shutil.rmtree(str(copy), ignore_errors=True)
    shutil.copytree(str(kit), str(copy), ignore=shutil.ignore_patterns("result"))
    cache = re.sub(rb": [0-9a-f]{8}", b": 3a000000", (copy / "calibration.cache").read_bytes())
    (copy / "calibration.cache").write_bytes(cache)
    contents = json.loads((copy / "kit.json").read_text())
    contents["files"]["calibration.cache"] = hashlib.sha256(cache).hexdigest()
    (copy / "kit.json").write_text(json.dumps(contents))
    return copy


def speed_up(result: dict) -> float:
    return result["cold_seconds"] / result["engine"]["measured"]["seconds"]


def row(name: str, result: dict) -> str:
    if "check" not in result:
        return f"| {name} | {result['failure']['cause']} |"
    check = result["check"]
    figures = ", ".join(f"{key} {value:g}" for key, value in check.get("figures", {}).items())
    layers = Counter(layer["precision"] for layer in check["layers"])
    latency = "{median} / {p99}".format(**check["latency_ms"]) if "latency_ms" in check else ""
    precisions = ", ".join(f"{count} {precision}" for precision, count in layers.most_common())
    seconds = f"{result['engine']['measured']['seconds']:.1f}"
    if "cold_seconds" in result:
        seconds += f", cold {result['cold_seconds']:.1f}: {speed_up(result):.1f}x"
    cells = (name, check["status"], figures, check.get("batch"), latency, precisions, seconds)
    return "| " + " | ".join(map(str, cells)) + " |"


def holds(name: str, result: dict) -> bool:
    return result.get("check", {}).get("status") == ("failed" if name == SPOILT else "passed")


def chosen_kits(folder: Path, only: list) -> dict:
    """The lowest precisions come last: they take longest, and gain from the others' timings."""
    if (folder / "out" / SOUND / "kit").exists():
        spoil(folder / "out" / SOUND / "kit")
    kits = {f"{kit.parts[-3]}/{kit.parts[-2]}": kit for kit in sorted(folder.glob("out/*/*/kit"))}
    known = {*kits, *(name.partition("/")[0] for name in kits)}
    if not kits or not known.issuperset(only):
        sys.exit(f"{folder} has these kits: {', '.join(kits) or 'none'}. `write` makes the others.")
    names = [name for name in kits if not only or name in only or name.partition("/")[0] in only]
    return {name: kits[name] for name in sorted(names, key=lambda name: PRECISIONS.index(name[-4:]))}


def run(folder: Path, only: list, timeout: float) -> int:
    kits, record = chosen_kits(folder, only), folder / "results.json"
    results = json.loads(record.read_text()) if record.exists() else {}
    columns = ("Build", "Check", "Agreement", "Batch", "Latency, median / p99 (ms)", "Layers", "Build (s)")
    print(f"| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|", flush=True)
    timings: dict = {}
    for name, kit in kits.items():
        model = name.partition("/")[0]
        if name in TIMED:
            results[name] = time_rebuild(kit, timeout)
        else:
            results[name] = run_with_timings(kit, timings.get(model), timeout)
        if (kit / TIMINGS).exists():
            timings[model] = kit / TIMINGS
        record.write_text(json.dumps(results))
        print(row(name, results[name]), flush=True)
    return int(not all(holds(name, results[name]) for name in kits))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", choices=("write", "run"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--corpus", type=Path)
    parser.add_argument("--tensorrt", default="8.5.3")
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME", help="these models or builds")
    parser.add_argument("--timeout", type=float, default=1800, metavar="SECONDS", help="for each build")
    options = parser.parse_args()
    if options.step == "run":
        return run(options.folder.resolve(), options.only, options.timeout)
    if not options.corpus:
        parser.error("write needs --corpus")
    return write(options.folder.resolve(), options.corpus.resolve(), options.tensorrt, options.only)


if __name__ == "__main__":
    sys.exit(main())
