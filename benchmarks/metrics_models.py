"""This module prepares a model and the corpus's labelled photos for the benchmarks of the metrics."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

import pipelines
from pipelines.store.store import Store


def cleaned(source: Path, folder: Path) -> Path:
    """The float graph that `enginery build SOURCE` makes, with the head that the model states."""
    folder.mkdir()
    command = [sys.executable, "-m", "pipelines", "init", str(source.absolute())]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    store = folder / "store"
    request = pipelines.select(folder / "enginery.yaml", out=folder / "out", store=store, until="CleanOnnx")
    build = pipelines.build(request).builds[0]
    if build.error:
        sys.exit(build.error)
    return Store(str(store)).unpack(build.done["clean"].result, folder / "clean") / "clean.onnx"


def yolo_set(coco: Path, task: str, folder: Path, most: int | None = None) -> Path:
    """A copy of the validation part, with polygons for a segmenter, since Ultralytics writes beside it."""
    labels = coco / ("polygons" if task == "segment" else "yolo/labels/val2017")
    categories = json.loads((coco / "json/annotations/instances_val2017.json").read_text())["categories"]
    ids = sorted(category["id"] for category in categories)
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
    for path in sorted(labels.glob("*.txt"))[:most]:
        rows = [line.split(" ", 1) for line in path.read_text().splitlines()]
        if task == "segment":  # these have COCO's own ids
            rows = [(ids.index(int(number)), rest) for number, rest in rows]
        (folder / "labels" / path.name).write_text("".join(f"{number} {rest}\n" for number, rest in rows))
        shutil.copy(coco / f"yolo/images/val2017/{path.stem}.jpg", folder / "images")
    names = yaml.safe_load((coco / "yolo/data.yaml").read_text())["names"]
    keys = {"path": str(folder), "train": "images", "val": "images", "names": names}
    (folder / "data.yaml").write_text(yaml.safe_dump(keys))
    return folder / "data.yaml"
