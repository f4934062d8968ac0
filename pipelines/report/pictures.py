"""This module makes the report's pictures from the user's photos. One that is gone by now is left out."""

import base64
import contextlib
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from pycocotools import mask as rle

from converters.data.truth.class_maps import Runs
from converters.errors import EngineryError
from converters.predictor.drawing import draw
from converters.predictor.photos import read_photo
from converters.predictor.prediction import Patch, Prediction
from converters.predictor.preprocessing import Preprocessing, Size, as_image
from pipelines.report.outcome import Outcome

_CALIBRATION_PICTURES, _DIFFERENCES = 8, 4
_SMALL, _LARGE = 160, 512


class Pair(NamedTuple):
    name: str
    source: str
    """A data URL, as is `build`."""
    build: str


def as_fed(outcome: Outcome) -> list[str]:
    """The first calibration pictures, resized as for the model, as data URLs."""
    if not (fed := outcome.findings("calibrate", "measurements").get("fed")):
        return []
    preprocessing, pictures = Preprocessing.of(fed["preprocess"]), []
    plain = preprocessing._replace(mean=(0.0,), std=(1.0,), color="rgb")
    for path in outcome.calibration_pictures[:_CALIBRATION_PICTURES]:
        if photo := _read(path, preprocessing.white_level):
            pixels = np.empty((3, fed["height"], fed["width"]), np.float32)
            plain.fill(pixels, photo.convert("L").convert("RGB") if fed["channels"] == 1 else photo)
            picture = Image.fromarray(pixels.transpose(1, 2, 0).astype(np.uint8))
            pictures.append(_url(picture.resize(_fitted(picture.size, _SMALL))))
    return pictures


def differences(outcome: Outcome) -> Iterator[Pair]:
    """Each photo with the float model's prediction drawn on it, and with the build's."""
    labels = {each["class"]: each["label"] for each in outcome.metric.get("classes", ())}
    for each in outcome.differences[:_DIFFERENCES]:
        if each["path"] and (photo := _read(each["path"])):
            shown = photo.resize(_fitted(photo.size, _LARGE))
            drawn = (
                draw(shown, _prediction(each[side], photo.size, shown.size, labels))
                for side in ("source", "build")
            )
            yield Pair(each["name"], *map(_url, drawn))


def _read(path: str, white: float | None = None) -> Image.Image | None:
    with contextlib.suppress(EngineryError):
        return as_image(read_photo(path, white))
    return None


def _fitted(size: Size, longest: int) -> Size:
    width, height = (max(1, round(side * longest / max(size))) for side in size)
    return width, height


def _url(picture: Image.Image) -> str:
    """It holds the pixels alone, and none of the photo's metadata."""
    Image.fromarray(np.asarray(picture)).save(file := io.BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _prediction(stored: Mapping[str, Any], photo: Size, size: Size, labels: Mapping[int, str]) -> Prediction:
    """A stored prediction for the photo, scaled to `size`."""
    listed = stored.get("objects") or stored.get("classes") or []
    names = {**labels, **{each["class"]: each["label"] for each in listed}}
    prediction = Prediction(size, [names.get(n, f"class {n}") for n in range(max(names, default=0) + 1)])
    if "class_map" in stored:
        prediction.class_map = _nearest(Runs.from_json(stored["class_map"]).pixels, size)
    elif listed and "classes" in stored:
        prediction.probabilities = np.full(len(prediction.labels), -1, np.float32)
        prediction.probabilities[[each["class"] for each in listed]] = [each["score"] for each in listed]
    elif listed:
        _add_objects(prediction, listed, np.divide(size, photo))
    return prediction


def _add_objects(prediction: Prediction, objects: Sequence[Mapping[str, Any]], scale: np.ndarray) -> None:
    columns = {key: np.array([each[key] for each in objects]) for key in objects[0]}
    prediction.classes, prediction.scores = columns["class"], columns["score"]
    prediction.boxes = columns["box"] * np.tile(scale, 2)
    if "keypoints" in columns:
        prediction.keypoints = columns["keypoints"] * np.append(scale, 1)
    if "corners" in columns:
        prediction.corners = columns["corners"] * scale
    if "mask" in columns:
        masks = (_nearest(rle.decode(mask), prediction.size) for mask in columns["mask"])
        prediction.patches = [Patch(0, 0, mask > 0) for mask in masks]


def _nearest(pixels: np.ndarray, size: Size) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels.astype(np.int32)).resize(size, Image.Resampling.NEAREST))
