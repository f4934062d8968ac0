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

from PIL import Image

from benchmarks.oracles.agreement import agreement

HERE = Path(__file__).parent
ENGINERY = Path(sys.executable).with_name("enginery")
TARGETS = {"fp16": {"rtx": "built", "jetson-orin-nano:jetpack-6.2": "kit"}, "fp32": {"rtx": "built"}}
"""By precision, each target with the status that its build must end in."""
PHOTOS = 8


class Model(NamedTuple):
    family: str
    source: str
    """A published name, or the name of what the family's script makes."""
    weights: str
    """Where they come from."""
    size: str | None = None
    """The size that the library itself gives a photo of 640×480, where that follows the photo."""
    min_size: int | None = None
    """A smaller value of torchvision's setting than its default."""

    @property
    def name(self) -> str:
        return self.source.rpartition(":")[2].rpartition("/")[2]


TRAINED, TRUNK, SET = "trained", "trained trunk", "set"
MODELS = (
    Model("ultralytics", "yolo11n.pt", TRAINED),
    Model("ultralytics", "yolov8n-seg.pt", TRAINED),
    Model("ultralytics", "yolov8n-nms.onnx", TRAINED),
    Model("ultralytics", "yolov8n-dynamic.onnx", TRAINED),
    Model("ultralytics", "yolov8n-half.onnx", TRAINED),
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
    Model("transformers", "hf:microsoft/resnet-50", TRAINED),
    Model("transformers", "hf:facebook/detr-resnet-50", TRAINED),
    Model("transformers", "rt_detr", SET),
    Model("transformers", "yolos", SET),
    Model("transformers", "segformer", SET),
    Model("transformers", "mobilevit", SET),
    Model("transformers", "deit", SET),
    Model("torchvision", "mobilenet_v3_large", TRUNK),
    Model("torchvision", "lraspp_mobilenet_v3_large", TRUNK, "520,693"),
    Model("torchvision", "ssdlite320_mobilenet_v3_large", TRUNK),
    Model("torchvision", "retinanet_resnet50_fpn", TRUNK, "240,320", 240),
    Model("torchvision", "fcos_resnet50_fpn", TRUNK, "240,320", 240),
    Model("torchvision", "fasterrcnn_mobilenet_v3_large_320_fpn", TRUNK, "320,426"),
)


def call(*command: object, cwd: Path | None = None) -> None:
    subprocess.run(list(map(str, command)), cwd=cwd, check=True, capture_output=True, text=True)


def source_of(model: Model, options: argparse.Namespace) -> tuple[object, list[object]]:
    """SOURCE, and the options that name its weights. A local model is made the first time."""
    if ":" in model.source:
        return model.source, []
    if (published := options.corpus / "vision" / model.source).exists():
        return published, []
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
    return f"torchvision:{model.source}", ["--weights", path]


def photos_in(corpus: Path) -> list[Path]:
    """They are 4:3, as are the engines of the detectors whose own size follows the photo."""
    photos = sorted((corpus / "coco/yolo/images/val2017").iterdir())
    return [photo for photo in photos if Image.open(photo).size == (640, 480)][:PHOTOS]


def compared(
    line: list[object], precision: str, work: Path, options: argparse.Namespace
) -> tuple[str, str, bool]:
    """Builds the model and runs the photos. Returns the task, what was found, and whether that matches."""
    out, targets = work / precision, TARGETS[precision]
    places = ["--out", out, "--store", options.folder / "store", "--python", options.python]
    call(ENGINERY, "build", *line, "--target", ",".join(targets), "--precision", precision, *places, cwd=work)
    builds = json.loads((out / "report.json").read_text())["builds"]
    folders = {build["status"]: out / build["folder"] for build in builds}
    assert set(folders) == set(targets.values()), builds
    call(ENGINERY, "run", folders["built"], *photos_in(options.corpus), "--out", out / "seen", "--no-drawing")
    task = json.loads((folders["built"] / "manifest.json").read_text())["interface"]["task"]
    return task, *agreement(work / "oracle.json", out / "seen/predictions.json")


def row(model: Model, options: argparse.Namespace) -> tuple[str, str]:
    """A line of the table, and its verdict. A miss is tried in FP32, to tell rounding from a fault."""
    work = options.folder / "runs" / model.name
    work.mkdir(parents=True, exist_ok=True)
    try:
        source, weights = source_of(model, options)
        if not (theirs := work / "oracle.json").exists():
            more = [*weights, *(["--min-size", model.min_size] if model.min_size else [])]
            oracle = HERE / f"oracles/{model.family}_oracle.py"
            call(options.python, oracle, source, theirs, *photos_in(options.corpus), *more)
        line = [source, *weights, *(["--size", model.size] if model.size else [])]
        task, found, holds = compared(line, "fp16", work, options)
        verdict = "FP16"
        if not holds:
            _, exact, holds = compared(line, "fp32", work, options)
            found, verdict = f"FP16: {found}. FP32: {exact}", "FP32 only" if holds else "no"
    except subprocess.CalledProcessError as error:
        (work / "error.log").write_text(error.stdout + error.stderr)
        task, found, verdict = "", f"failed: see {work / 'error.log'}", "no"
    return f"| {' | '.join((model.family, model.name, task, model.weights, found, verdict))} |", verdict


def main() -> int:
    models = {model.name: model for model in MODELS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=lambda path: Path(path).absolute())
    parser.add_argument("folder", type=lambda path: Path(path).absolute())
    parser.add_argument("--python", required=True)
    parser.add_argument("--only", nargs="+", metavar="NAME", choices=models, default=list(models))
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    print("| Family | Model | Task | Weights | Against its own library | Matches |\n" + "|---" * 6 + "|")
    verdicts = []
    with ThreadPoolExecutor(options.jobs) as pool:
        for text, verdict in pool.map(lambda name: row(models[name], options), options.only):
            print(text, flush=True)
            verdicts.append(verdict)
    half, single = verdicts.count("FP16"), verdicts.count("FP32 only")
    print(f"\nOf {len(verdicts)}, {half} match in FP16, and {single} more in FP32.")
    return int("no" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
