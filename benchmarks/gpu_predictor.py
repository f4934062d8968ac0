"""A build folder's own predictor on a real GPU, beside the build's simulation, by pycocotools' mAP.

    python -m benchmarks.gpu_predictor write FOLDER CORPUS       # anywhere: kits, photos and the simulation
    python3 benchmarks/gpu_predictor.py run FOLDER [BUILD ...]   # by the GPU, with TensorRT, NumPy and Pillow
    python -m benchmarks.gpu_predictor score FOLDER CORPUS       # anywhere, once FOLDER/engine is back

The model is the corpus' YOLOv8n-seg, with and without its masks. Each kit starts from the timings of the one
before it. A BUILD is a name such as boxes/server-fp16.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

BUILDS = ("boxes/server-fp16", "masks/server-fp16", "boxes/server-int8")
TIMINGS = "timing.cache"

CONFIG = """
models:
  boxes: &boxes
    source: {corpus}/vision/yolov8n_seg_dynamic_int8.onnx
    detection: {{head: yolov8, classes: 80, score: 0.001, iou: 0.7, max: 100}}
    calibration: {{data: {corpus}/coco/yolo/images/train2017}}
    precision: [fp16, int8]
  masks:
    <<: *boxes
    task: segment
    detection: {{head: yolov8, score: 0.001, iou: 0.7, max: 100}}
    precision: fp16
targets:
  server: {{tensorrt: "8.5.3", local: false, tactic_sources: [cublas, edge_mask_convolutions]}}
"""


def photos_of(build: str) -> list:
    """Only the COCO file has masks."""
    return ["photos/json"] if build.startswith("masks") else ["photos"]


def write(folder: Path, corpus: Path, *builds: str) -> None:
    for name, photos in (("json", "json/val2017"), ("yolo", "yolo/images/val2017")):
        shutil.copytree(corpus / "coco" / photos, folder / "photos" / name, dirs_exist_ok=True)
    (folder / "enginery.yaml").write_text(CONFIG.format(corpus=corpus))
    enginery = Path(sys.executable).with_name("enginery")
    for build in builds or BUILDS:
        chosen = ["--model", build.partition("/")[0], "--precision", build[-4:]]
        subprocess.run(
            [enginery, "build", "--config", "enginery.yaml", "--store", "store", *chosen],
            cwd=folder,
            check=True,
        )


def run(folder: Path, *builds: str) -> None:
    (results := folder / "engine").mkdir(exist_ok=True)
    for build in builds or BUILDS:
        home, name = folder / "out" / build, build.replace("/", "-")
        (result := home / "kit/result").mkdir(exist_ok=True)
        if (results / TIMINGS).exists():
            shutil.copy(results / TIMINGS, result)
        status = subprocess.call([sys.executable, "kit/build.py"], cwd=home)
        if (result / TIMINGS).exists():
            shutil.copy(result / TIMINGS, results)
        for file in (*result.glob("*.json"), *result.glob("*.log")):
            shutil.copy(file, results / f"{name}-{file.name}")
        photos = [folder / each for each in photos_of(build)]
        # An engine that failed its check is still measured, to tell why.
        forced = ["--engine", result / "model.engine"] if status else []
        if not subprocess.call(
            [sys.executable, "-m", "predictor", *photos, *forced, "--out", home / "seen"], cwd=home
        ):
            shutil.copy(home / "seen/predictions.json", results / f"{name}.json")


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


def score(folder: Path, corpus: Path, *builds: str) -> None:
    from tests.converters.evaluate.coco_oracle import as_results, coco_map

    enginery = Path(sys.executable).with_name("enginery")
    print("| Build | Photos | Metric | Engine | Simulation | Difference, points |\n" + "|---" * 6 + "|")
    for build in builds or BUILDS:
        name, has_masks = build.replace("/", "-"), build.startswith("masks")
        line = [
            enginery,
            "run",
            f"out/{build}",
            *photos_of(build),
            "--on",
            "simulation",
            "--out",
            f"simulation/{name}",
        ]
        subprocess.run(line, cwd=folder, check=True, capture_output=True)
        content, sides = labelled(corpus, not has_masks), []
        categories = sorted(each["id"] for each in content["categories"])
        for ran_on, file in (
            ("engine", f"engine/{name}.json"),
            ("simulation", f"simulation/{name}/predictions.json"),
        ):
            written = json.loads((folder / file).read_text())
            assert written["ran_on"] == ran_on
            images = {int(Path(image["path"]).stem): image for image in written["images"]}
            sides.append(
                [each for number, image in images.items() for each in as_results(image, number, categories)]
            )
        for metric in ("map", "mask_map")[: 1 + has_masks]:
            engine, simulation = (100 * coco_map(content, results, metric) for results in sides)
            figures = f"{engine:.2f} | {simulation:.2f} | {engine - simulation:+.2f}"
            print(f"| {build} | {len(images)} | {metric} | {figures} |")


if __name__ == "__main__":
    step, *arguments = sys.argv[1:]
    paths = 1 if step == "run" else 2
    {"write": write, "run": run, "score": score}[step](
        *(Path(each).absolute() for each in arguments[:paths]), *arguments[paths:]
    )
