"""Our mAP beside pycocotools' on the same predictions, and beside Ultralytics' `val` for the same model.

    python -m benchmarks.metrics_agreement CORPUS/coco MODEL.onnx... [--python VISION_PYTHON]

The models are Ultralytics' exports of COCO detectors or segmenters. The corpus has no trained pose model, so
the keypoints are its labelled ones with errors added. Without `--python`, `val` is left out.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.metrics_models import cleaned, yolo_set
from converters.data.dataset import Batch, open_samples
from converters.data.listing import listing
from converters.data.parallel import over_batches
from converters.data.truth.classes import ModelClasses
from converters.data.truth.coco import CocoLabels
from converters.evaluate.figures import SCORE_CUT
from converters.evaluate.measurement import Measurement
from converters.evaluate.metrics.average_precision import AveragePrecision
from converters.evaluate.metrics.scorers import ObjectScorer, Scoring
from converters.evaluate.reference import open_reference
from converters.evaluate.runtime import Session
from converters.evaluate.source import measure_source
from converters.graph.files import load_graph
from converters.graph.interface import Interface
from converters.heads.nms.node import with_score_threshold
from converters.predictor.decoding import decode
from converters.settings.precision import MeasureSettings, Validation
from tests.converters.evaluate.coco_oracle import as_results, blurred, coco_map

VAL = Path(__file__).parent / "oracles/ultralytics_val.py"


def ours(clean: Path, data: Path, folder: Path) -> dict[str, float]:
    measure_source(clean, MeasureSettings(validation=Validation(data=data)), folder)
    with open_samples(data, Interface.beside(clean), "val") as samples, open_reference(folder) as reference:
        return Measurement.of_source(reference, samples).values("source")


def show(what: str, own: float, theirs: float) -> None:
    print(f"  {what}: ours {own:.6f}, pycocotools {theirs:.6f}, {abs(own - theirs):.0e} apart")


def beside_pycocotools(clean: Path, data: Path, folder: Path) -> None:
    content, interface = json.loads(data.read_text()), Interface.beside(clean)
    images = {image["file_name"]: image["id"] for image in content["images"]}
    categories = sorted(category["id"] for category in content["categories"])
    session = Session(with_score_threshold(load_graph(clean), SCORE_CUT), threads=1)

    def predict(batch: Batch) -> list[dict]:
        outputs = {name: values[0] for name, values in session.run(batch.feeds).items()}
        found = decode(outputs, interface.meanings, batch.placements[0])
        return as_results(found, images[batch.samples[0].name], categories)

    with open_samples(data, interface, "val") as samples:
        results = [each for some in over_batches(predict, samples, interface, "predicting") for each in some]
    for name, value in ours(clean, data, folder).items():
        show(f"{name}, {len(samples)} photos", value, coco_map(content, results, name))


def keypoints_beside_pycocotools(data: Path) -> None:
    content, rng = json.loads(data.read_text()), np.random.default_rng(0)
    labels = CocoLabels(data, "pose", ModelClasses.of(range(1), ["person"]), 17)
    scorer, tables, results = ObjectScorer(Scoring(task="pose", meanings={}, own_labels=False)), [], []
    for entry, image in zip(listing(data, "val").entries, content["images"], strict=True):
        size = (image["width"], image["height"])
        own = [each for each in content["annotations"] if each["image_id"] == image["id"]]
        found = blurred(own, size, [1], "pose", rng)
        tables.append(scorer.score(found, labels(entry, size)).tables["keypoint_map"])
        results += as_results(found, image["id"], [1])
    print("labelled keypoints with errors added")
    show("keypoint_map", AveragePrecision(tables).value(), coco_map(content, results, "keypoint_map"))


def as_coco(data: Path) -> dict:
    """YOLO labels as a COCO file."""
    images, annotations = [], []
    for entry in listing(data, "val").entries:
        with Image.open(entry.path) as image:
            images.append({"id": int(entry.path.stem), "width": image.width, "height": image.height})
        for number, *values in map(str.split, entry.objects.read_text().splitlines()):
            points = np.array(values, float).reshape(-1, 2) * image.size
            if len(points) == 2:
                points = points[0] + points[1] * [[-0.5], [0.5]]
            annotations.append(
                {"id": len(annotations) + 1, "image_id": images[-1]["id"], "category_id": int(number)}
                | {"bbox": [*points.min(0), *np.ptp(points, 0)], "area": 1, "iscrowd": 0}
                | {"segmentation": [points.ravel().tolist()]}
            )
    return {"images": images, "annotations": annotations, "categories": [{"id": at} for at in range(80)]}


def beside_ultralytics(source: Path, clean: Path, coco: Path, python: str, folder: Path) -> None:
    interface = Interface.beside(clean)
    data = yolo_set(coco, interface.task, folder / "set")
    arguments = [source, data, interface.task, interface.inputs[0].shape[-1], folder / "val.json"]
    subprocess.run([python, VAL, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    theirs = json.loads((folder / "val.json").read_text())
    for name, value in ours(clean, data, folder).items():
        predicted = coco_map(as_coco(data), theirs["results"], name)
        print(
            f"  {name}, YOLO labels: ours {100 * value:.2f}, "
            f"Ultralytics' val {100 * theirs['val'][name]:.2f}, "
            f"and its predict by pycocotools {100 * predicted:.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coco", type=Path)
    parser.add_argument("models", type=Path, nargs="*")
    parser.add_argument("--python")
    options = parser.parse_args()
    annotations = options.coco / "json/annotations"
    keypoints_beside_pycocotools(annotations / "person_keypoints_val2017.json")
    for source in options.models:
        with tempfile.TemporaryDirectory() as name:
            clean = cleaned(source, (folder := Path(name)) / "model")
            print(source.name, flush=True)
            beside_pycocotools(clean, annotations / "instances_val2017.json", folder)
            if options.python:
                beside_ultralytics(source, clean, options.coco, options.python, folder)


if __name__ == "__main__":
    main()
