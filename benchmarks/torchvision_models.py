"""Builds torchvision's models from one line, and compares their predictions with torchvision's own.

    python benchmarks/torchvision_models.py VISION_PYTHON PHOTOS FOLDER [NAME...] [--size 320] [--photos 12]

Weights are made in FOLDER by torchvision_weights.py, unless they are there. Each model is built for
TensorRT-RTX and JetPack 6.2, and run on the photos with `enginery run`.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from converters.predictor.detections import overlaps

HERE = Path(__file__).parent
MODELS = (
    "resnet18",
    "mobilenet_v3_large",
    "lraspp_mobilenet_v3_large",
    "deeplabv3_mobilenet_v3_large",
    "fcn_resnet50",
    "ssdlite320_mobilenet_v3_large",
    "ssd300_vgg16",
    "retinanet_resnet50_fpn",
    "fcos_resnet50_fpn",
    "fasterrcnn_mobilenet_v3_large_320_fpn",
    "fasterrcnn_resnet50_fpn",
)
CLEAR = 0.3
"""The score from which a detection is clear, if it is also 0.1 above the last of a full list."""


def found_again(one: list[dict[str, Any]], other: list[dict[str, Any]]) -> list[bool]:
    """For each clear detection of `one`, whether `other` has a box of its class at an IoU of 0.9."""
    cut = max(CLEAR, one[-1]["score"] + 0.1 if len(one) >= 100 else 0)
    found = []
    for each in one:
        # A box that lies wholly in the bars has no area in the photo.
        if each["score"] >= cut and min(np.subtract(each["box"][2:], each["box"][:2])) >= 1:
            rivals = np.reshape([rival["box"] for rival in other if rival["class"] == each["class"]], (-1, 4))
            found.append(bool(overlaps(np.array([each["box"]]), rivals).max(initial=0) >= 0.9))
    return found


def agreement(wanted_file: Path, got_file: Path) -> str:
    files = (wanted_file, got_file)
    pairs = list(zip(*(json.loads(file.read_text())["images"] for file in files), strict=True))
    if "objects" in pairs[0][0]:
        ours = [hit for wanted, got in pairs for hit in found_again(got["objects"], wanted["objects"])]
        theirs = [hit for wanted, got in pairs for hit in found_again(wanted["objects"], got["objects"])]
        return f"{sum(theirs)} of its {len(theirs)} clear detections, and {sum(ours)} of our {len(ours)}"
    if "classes" in pairs[0][0]:
        firsts = [(wanted["classes"][0], got["classes"][0]) for wanted, got in pairs]
        same = sum(wanted["class"] == got["class"] for wanted, got in firsts)
        error = max(abs(wanted["score"] - got["score"]) for wanted, got in firsts)
        return f"{same} of {len(firsts)} classes, with scores within {error:.1e}"
    wanted, got = (
        np.concatenate([np.ravel(Image.open(file.with_name(pair[side]["class_map"]))) for pair in pairs])
        for side, file in enumerate(files)
    )
    ious = [
        ((wanted == at) & (got == at)).sum() / ((wanted == at) | (got == at)).sum()
        for at in np.unique(wanted)
    ]
    return f"a lowest IoU of {min(ious):.4f} over {len(ious)} classes"


def run(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("pictures", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=MODELS)
    parser.add_argument("--size", default="320", help="of the models whose input follows the photo")
    parser.add_argument("--photos", type=int, default=12)
    parser.add_argument("--precision", default="fp32")
    arguments = parser.parse_args()
    python, folder = arguments.python, arguments.folder
    enginery = Path(sys.executable).with_name("enginery")
    photos = sorted(arguments.pictures.glob("*.jpg"))[: arguments.photos]
    if missing := [name for name in arguments.names if not (folder / f"{name}.pth").exists()]:
        run(python, HERE / "torchvision_weights.py", folder, arguments.pictures, *missing)
    for name in arguments.names:
        source, out = f"torchvision:{name}", folder / name
        given = ["--weights", folder / f"{name}.pth"]
        if not name.startswith(("ssd", "resnet", "mobilenet")):
            given += ["--size", arguments.size]
        targets = ["--target", "rtx,jetson-orin-nano:jetpack-6.2", "--precision", arguments.precision]
        run(enginery, "build", source, *given, *targets, "--python", python, "--out", out)
        run(enginery, "run", out / name / f"rtx-{arguments.precision}", *photos, "--out", out / "ours")
        oracle = out / "oracle" / "predictions.json"
        oracle.parent.mkdir(exist_ok=True)
        run(python, HERE / "oracles" / "torchvision_oracle.py", source, oracle, *photos, *given)
        print(
            f"{name} agrees with torchvision on {agreement(oracle, out / 'ours' / oracle.name)}", flush=True
        )


if __name__ == "__main__":
    main()
