"""Today's models, each from one line to an RTX engine and a JetPack 6.2 kit, beside its own library.

    python -m benchmarks.families CORPUS FOLDER --python VISION_PYTHON [--only NAME ...] [--jobs 2]

VISION_PYTHON has torchvision, timm, transformers and Ultralytics. FOLDER keeps the models that are made
here, and what each library found. Ours are the results of `enginery run` on the RTX build, simulated.
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.oracles.agreement import agreement

HERE = Path(__file__).parent
ENGINERY = Path(sys.executable).with_name("enginery")
TARGETS = "rtx,jetson-orin-nano:jetpack-6.2"
PHOTOS = 8


class Model(NamedTuple):
    family: str
    source: str
    """A published name, or the name of what the family's script makes."""
    weights: str
    """Where they come from."""
    size: int | None = None

    @property
    def name(self) -> str:
        return self.source.rpartition(":")[2].rpartition("/")[2]


TRAINED, TRUNK, SET = "trained", "trained trunk", "set"
MODELS = (
    Model("ultralytics", "yolo11n.pt", TRAINED),
    Model("ultralytics", "yolov8n-seg.pt", TRAINED),
    Model("ultralytics", "yolov8n-nms.onnx", TRAINED),
    Model("ultralytics", "yolov8n-dynamic.onnx", TRAINED),
    Model("ultralytics", "yolo11n-pose.pt", TRUNK),
    Model("ultralytics", "yolo11n-obb.pt", TRUNK),
    Model("ultralytics", "yolo11n-cls.pt", SET),
    Model("ultralytics", "yolov5nu.pt", SET),
    Model("ultralytics", "yolov10n.pt", SET),
    Model("ultralytics", "yolo12n.pt", SET),
    Model("ultralytics", "yolo26n.pt", SET),
    Model("ultralytics", "yolo26n-seg-end2end.onnx", SET),
    Model("ultralytics", "yolov8n-rtdetr.pt", SET),
    Model("timm", "timm:mobilenetv3_large_100.ra_in1k", TRAINED),
    Model("timm", "timm:resnet18.a1_in1k", TRAINED),
    Model("timm", "timm:deit_tiny_patch16_224.fb_in1k", TRAINED),
    Model("transformers", "hf:microsoft/resnet-50", TRAINED),
    Model("transformers", "hf:facebook/detr-resnet-50", TRAINED),
    Model("transformers", "rt_detr", SET),
    Model("transformers", "segformer", SET),
    Model("torchvision", "mobilenet_v3_large", TRUNK),
    Model("torchvision", "lraspp_mobilenet_v3_large", TRUNK),
    Model("torchvision", "ssdlite320_mobilenet_v3_large", TRUNK),
    Model("torchvision", "retinanet_resnet50_fpn", TRUNK, 256),
    Model("torchvision", "fcos_resnet50_fpn", TRUNK, 256),
    Model("torchvision", "fasterrcnn_mobilenet_v3_large_320_fpn", TRUNK),
)


def call(*command: object, cwd: Path | None = None) -> None:
    subprocess.run(list(map(str, command)), cwd=cwd, check=True, capture_output=True, text=True)


def source_of(model: Model, options: argparse.Namespace) -> tuple[object, list[object]]:
    """SOURCE, and the options that go with it. A local model is made the first time."""
    if ":" in model.source:
        return model.source, []
    folder, scenes = options.folder / model.family, options.corpus / "images/scenes"
    path = folder / (f"{model.source}.pth" if model.family == "torchvision" else model.source)
    script, *arguments = {
        "ultralytics": ["ultralytics_models.py", options.corpus, folder, model.source],
        "transformers": [
            "transformers_models.py",
            folder,
            *sorted(scenes.iterdir())[:8],
            "--only",
            model.source,
        ],
        "torchvision": ["torchvision_weights.py", folder, scenes, model.source],
    }[model.family]
    if not path.exists():
        call(options.python, HERE / script, *arguments)
    if model.family != "torchvision":
        return path, []
    return f"torchvision:{model.source}", ["--weights", path, *(["--size", model.size] if model.size else [])]


def photos_in(corpus: Path) -> list[Path]:
    """They are 4:3, as are the engines of the detectors whose own size follows the photo."""
    from PIL import Image

    photos = sorted((corpus / "coco/yolo/images/val2017").iterdir())
    return [photo for photo in photos if Image.open(photo).size == (640, 480)][:PHOTOS]


def row(model: Model, options: argparse.Namespace) -> tuple[str, bool]:
    work, photos = options.folder / "runs" / model.name, photos_in(options.corpus)
    work.mkdir(parents=True, exist_ok=True)
    try:
        source, more = source_of(model, options)
        if not (theirs := work / "oracle.json").exists():
            call(options.python, HERE / f"oracles/{model.family}_oracle.py", source, theirs, *photos, *more)
        line = [
            source,
            *more,
            "--python",
            options.python,
            "--target",
            TARGETS,
            "--precision",
            options.precision,
        ]
        call(ENGINERY, "build", *line, "--store", options.folder / "store", cwd=work)
        builds = json.loads((work / "out/report.json").read_text())["builds"]
        assert {build["status"] for build in builds} == {"built", "kit"}
        folder = work / "out" / builds[0]["folder"]
        call(ENGINERY, "run", folder, *photos, "--out", work / "seen")
    except subprocess.CalledProcessError as error:
        (work / "error.log").write_text(error.stdout + error.stderr)
        return f"| {model.name} | failed: see {work / 'error.log'} |", False
    task = json.loads((folder / "manifest.json").read_text())["interface"]["task"]
    found, holds = agreement(theirs, work / "seen/predictions.json")
    cells = (model.family, model.name, task, model.weights, found, "yes" if holds else "**no**")
    return f"| {' | '.join(cells)} |", holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=lambda path: Path(path).absolute())
    parser.add_argument("folder", type=lambda path: Path(path).absolute())
    parser.add_argument("--python", required=True)
    parser.add_argument("--precision", default="fp16")
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    models = [model for model in MODELS if not options.only or model.name in options.only]
    print("| Family | Model | Task | Weights | Against its own library | Matches |\n" + "|---" * 6 + "|")
    results = []
    with ThreadPoolExecutor(options.jobs) as pool:
        for text, holds in pool.map(lambda model: row(model, options), models):
            print(text, flush=True)
            results.append(holds)
    print(f"\n{sum(results)} of {len(results)} match.")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
