"""A build folder's own predictor on a real GPU, beside its simulation and TensorRT's own calibrators.

    python -m benchmarks.gpu_predictor write FOLDER CORPUS [BUILD ...]    # anywhere: kits and photos
    python3 benchmarks/gpu_predictor.py run FOLDER [BUILD ...]            # by the GPU
    python3 benchmarks/gpu_predictor.py time FOLDER                       # there, once it is idle
    python -m benchmarks.gpu_predictor score FOLDER CORPUS [BUILD ...]    # anywhere, with FOLDER/engine

The GPU's machine needs TensorRT 8.5, cuBLAS, NumPy and Pillow. `boxes` and `masks` are the corpus'
YOLOv8n-seg, `yolo11` its YOLO11n. `classes` is timm's MobileNetV3-L and `efficientnet` its EfficientNet-B0,
which ENGINERY_VISION exports. Each build starts from the timings of those before it. A peer, `entropy` or
`minmax`, needs its FP16 kit.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

PEERS = ("entropy", "minmax")
KINDS = (*PEERS, "server-fp16", "server-int8", "qdq-int8")  # a peer times most of what the others need
BUILDS = [f"{model}/{kind}" for model in ("boxes", "classes") for kind in KINDS]
BUILDS += [f"{model}/{kind}" for model in ("masks", "yolo11") for kind in ("server-fp16", "server-int8")]
BUILDS += ["yolo11/qdq-int8", "efficientnet/server-int8"]
TIMINGS = "timing.cache"
# By model: the photos that judge it, and those for its peers and timing. Only the COCO file has masks.
PHOTOS = {
    "boxes": ("coco", "coco_train"),
    "masks": ("coco/json", "coco_train"),
    "yolo11": ("coco", "coco_train"),
    "classes": ("imagenet", "imagenet_train"),
    "efficientnet": ("imagenet", "imagenet_train"),
}
SOURCES = {
    "coco/json": "coco/json/val2017",
    "coco/yolo": "coco/yolo/images/val2017",
    "coco_train": "coco/yolo/images/train2017",
    "imagenet": "images/validation",
    "imagenet_train": "images/calibration",
}

CONFIG = """
models:
  boxes: &boxes
    source: {corpus}/vision/yolov8n_seg_dynamic_int8.onnx
    inputs: {{images: {{shape: [3, 320, 320]}}}}
    batch: 32
    detection: {{head: yolov8, classes: 80, score: 0.001, iou: 0.7, max: 100}}
    calibration: {{data: {corpus}/coco/yolo/data.yaml}}
    validation: {{data: {corpus}/coco/yolo/data.yaml}}
    precision: [fp16, int8]
  masks:
    <<: *boxes
    task: segment
    detection: {{head: yolov8, score: 0.001, iou: 0.7, max: 100}}
    validation: null
  yolo11: {{<<: *boxes, source: {corpus}/vision/yolo11n_dynamic_int8.onnx}}
  classes: &classes
    source: {{name: "timm:mobilenetv3_large_100.ra_in1k", python: {python}}}
    task: classify
    batch: 32
    calibration: {{data: {corpus}/images/calibration}}
    precision: [fp16, int8]
  efficientnet: {{<<: *classes, source: {{name: "timm:efficientnet_b0.ra_in1k", python: {python}}}}}
targets:
  server: &server
    tensorrt: "8.5.3"
    local: false
    tactic_sources: [cublas, edge_mask_convolutions]
    optimization_level: 2
  qdq: {{<<: *server, int8: qdq}}
"""


def write(folder: Path, corpus: Path, *builds: str) -> None:
    for name, photos in SOURCES.items():
        shutil.copytree(corpus / photos, folder / "photos" / name, dirs_exist_ok=True)
    python = os.environ.get("ENGINERY_VISION", sys.executable)
    (folder / "enginery.yaml").write_text(CONFIG.format(corpus=corpus, python=python))
    command = [
        Path(sys.executable).with_name("enginery"),
        "build",
        "--config",
        "enginery.yaml",
        "--store",
        "store",
    ]
    chosen = [build.replace("-", "/").split("/") for build in builds or BUILDS if not build.endswith(PEERS)]
    for model, target, precision in chosen:
        line = [*command, "--model", model, "--target", target, "--precision", precision]
        subprocess.run(line, cwd=folder, check=True)


def home_of(folder: Path, build: str) -> Path:
    return folder / "out" / (f"{build.partition('/')[0]}/server-fp16" if build.endswith(PEERS) else build)


def run(folder: Path, *builds: str) -> None:
    (results := folder / "engine").mkdir(exist_ok=True)
    for build in builds or BUILDS:
        (model, kind), home, name = build.split("/"), home_of(folder, build), build.replace("/", "-")
        photos, training = (folder / "photos" / each for each in PHOTOS[model])
        engine, timings = results / f"{name}.engine", results / f"{model}-{TIMINGS}"
        if kind in PEERS:
            status = peers(home, kind, training, engine, timings)
        else:
            (result := home / "kit/result").mkdir(exist_ok=True)
            if timings.exists():
                shutil.copy(timings, result / TIMINGS)
            status = subprocess.call([sys.executable, "kit/build.py", "--locks", result], cwd=home)
            copies = {
                file: results / f"{name}-{file.name}"
                for file in (*result.glob("*.json"), *result.glob("*.log"))
            }
            for file, copy in (copies | {result / TIMINGS: timings, result / "model.engine": engine}).items():
                if file.exists():
                    shutil.copy(file, copy)
        # An engine that failed its check is still measured, to tell why.
        options = [
            "--out",
            seen := home / f"seen-{kind}",
            "--no-drawing",
        ]
        options += ["--engine", engine] if status or kind in PEERS else []
        if not subprocess.call([sys.executable, "-m", "predictor", photos, *options], cwd=home):
            shutil.copy(seen / "predictions.json", results / f"{name}.json")


def peers(home: Path, *arguments: object) -> int:
    script = Path(__file__).absolute().with_name("gpu_peers.py")
    return subprocess.call([sys.executable, script, *map(str, arguments)], cwd=home)


def time(folder: Path) -> None:
    for model, (_, training) in PHOTOS.items():
        home = home_of(folder, f"{model}/server-fp16")
        if home.exists() and (engines := sorted(folder.glob(f"engine/{model}-*.engine"))):
            peers(home, "time", folder / "photos" / training, *engines)


def labelled(corpus: Path, with_yolo: bool) -> dict:
    """The corpus' COCO file, and its YOLO labels in the same form."""
    from PIL import Image

    content = json.loads((corpus / "coco/json/annotations/instances_val2017.json").read_text())
    categories, known = (
        sorted(each["id"] for each in content["categories"]),
        {i["id"] for i in content["images"]},
    )
    for photo in sorted((corpus / "coco/yolo/images/val2017").iterdir()) if with_yolo else ():
        if (image := int(photo.stem)) in known:
            continue
        (width, height), labels = (
            Image.open(photo).size,
            corpus / f"coco/yolo/labels/val2017/{photo.stem}.txt",
        )
        content["images"].append({"id": image, "width": width, "height": height})
        for line in labels.read_text().splitlines() if labels.exists() else ():
            number, x, y, w, h = map(float, line.split())
            box = [(x - w / 2) * width, (y - h / 2) * height, w * width, h * height]
            found = {"image_id": image, "category_id": categories[int(number)], "bbox": box, "iscrowd": 0}
            content["annotations"].append(
                found | {"id": -len(content["annotations"]), "area": box[2] * box[3]}
            )
    return content


def metrics_of(file: Path, ran_on: str, model: str, corpus: Path) -> dict:
    from tests.converters.evaluate.coco_oracle import as_results, coco_map

    written = json.loads(file.read_text())
    assert written["ran_on"] == ran_on
    images = {int(Path(image["path"]).stem.partition("_")[0]): image for image in written["images"]}
    if PHOTOS[model][0] == "imagenet":  # a photo's name begins with its class
        return {"top1": sum(each["classes"][0]["class"] == n for n, each in images.items()) / len(images)}
    content = labelled(corpus, with_yolo=model != "masks")
    categories = sorted(each["id"] for each in content["categories"])
    found = [each for number, image in images.items() for each in as_results(image, number, categories)]
    return {
        metric: coco_map(content, found, metric) for metric in ("map", "mask_map")[: 1 + (model == "masks")]
    }


def score(folder: Path, corpus: Path, *builds: str) -> None:
    enginery = Path(sys.executable).with_name("enginery")
    print("| Build | Metric | Engine | Simulation | Difference, points | Latency, ms |\n" + "|---" * 6 + "|")
    for build in builds or BUILDS:
        model, name = build.partition("/")[0], build.replace("/", "-")
        if not (found := folder / f"engine/{name}.json").exists():
            print(f"| {build} | not run |")
            continue
        simulated, timed = {}, found.with_suffix(".time")
        if not build.endswith(PEERS):
            line = [enginery, "run", f"out/{build}", f"photos/{PHOTOS[model][0]}", "--on", "simulation"]
            line += ["--out", f"simulation/{name}", "--no-drawing"]
            subprocess.run(line, cwd=folder, check=True, capture_output=True)
            simulated = metrics_of(
                folder / f"simulation/{name}/predictions.json", "simulation", model, corpus
            )
        latency = f"{json.loads(timed.read_text())['ms']:.3f}" if timed.exists() else ""
        for metric, value in metrics_of(found, "engine", model, corpus).items():
            other = simulated.get(metric)
            beside = " | " if other is None else f"{100 * other:.2f} | {100 * (value - other):+.2f}"
            print(f"| {build} | {metric} | {100 * value:.2f} | {beside} | {latency} |", flush=True)


if __name__ == "__main__":
    step, *arguments = sys.argv[1:]
    paths = 1 if step in ("run", "time") else 2
    {"write": write, "run": run, "time": time, "score": score}[step](
        *(Path(each).absolute() for each in arguments[:paths]), *arguments[paths:]
    )
