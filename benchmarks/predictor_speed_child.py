"""The part of predictor_speed.py that runs in the interpreter with Ultralytics."""

import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnxruntime
import torch
import ultralytics
from ultralytics.utils import nms

from converters.predictor.backend import Backend, batch_shape, by_photo
from converters.predictor.decoding import rows_to_read
from converters.predictor.folder import BuildFolder, Feed
from converters.predictor.predicting import Predictor
from converters.predictor.runner import Arrays

SPENT: Counter = Counter()
_WARM_UP = 3


def timed(name: str, function: Callable) -> Callable:
    def call(*arguments: Any, **keywords: Any) -> Any:
        started = time.thread_time()
        result = function(*arguments, **keywords)
        SPENT[name] += time.thread_time() - started
        return result

    return call


class CpuBackend(Backend):
    """ONNX Runtime stands in for the GPU. The outputs are copied as they are out of pinned memory."""

    ran_on = where = "simulation"

    def __init__(self, folder: BuildFolder, feed: Feed) -> None:
        super().__init__(feed._replace(batch=1), np.zeros(batch_shape(feed._replace(batch=1)), feed.dtype))
        session = onnxruntime.InferenceSession(folder.path / "model.onnx")
        self._run, self._names = timed("our model", session.run), folder.wanted

    def submit(self, count: int, score: float) -> None:
        self._outputs = dict(
            zip(self._names, self._run(self._names, {self.feed.name: self.samples}), strict=True)
        )

    def collect(self) -> list[Arrays]:
        (photo,) = by_photo(self._outputs, 1, 1)
        found = len(rows_to_read(photo["detection_scores"], photo["num_detections"], 0))
        return [{name: (array[:found] if "masks" in name else array).copy() for name, array in photo.items()}]

    def close(self) -> None:
        self._outputs = {}


class CpuPredictor(Predictor):
    def _open(self, feed: Feed, *_: Any) -> Backend:
        return CpuBackend(self.folder, feed)


def compare(title: str, photos: list[np.ndarray], ours: Predictor, theirs: Any) -> None:
    """Ultralytics takes BGR. With `retina_masks` its masks cover the whole photo, as ours do."""
    found: Counter = Counter()
    for number, bgr in enumerate([*photos[:_WARM_UP], *photos]):
        if number == _WARM_UP:
            SPENT.clear()
            found.clear()
        prediction = timed("ours", ours)(np.ascontiguousarray(bgr[..., ::-1]))
        timed("ours", getattr)(prediction, "masks")
        found.update(ours=len(prediction.boxes), theirs=len(theirs(bgr)[0].boxes))
    ms = {name: 1000 * seconds / len(photos) for name, seconds in SPENT.items()}
    own, other = ms["ours"] - ms["our model"], ms["theirs"]
    print(
        f"{title:28} {own:6.2f} {other:12.2f} {own / other:6.2f} {own / (other - ms['their NMS']):18.2f}"
        f"   {found['ours']} and {found['theirs']}"
    )


def main(folder: str, model: str, photos: str, count: str) -> None:
    cv2.setNumThreads(1)
    read = [cv2.imread(str(path)) for path in sorted(Path(photos).glob("*.jpg"))[: int(count)]]
    ours = CpuPredictor(folder)
    detection = ours.folder.setting("clean", "detection")
    yolo = ultralytics.YOLO(model, task=ours.folder.interface["task"])
    yolo(read[0], conf=detection["score"], iou=detection["iou"], max_det=detection["max"], verbose=False)
    torch.set_num_threads(1)
    theirs = yolo.predictor
    theirs.preprocess, theirs.postprocess = (
        timed("theirs", theirs.preprocess),
        timed("theirs", theirs.postprocess),
    )
    nms.non_max_suppression = timed("their NMS", nms.non_max_suppression)
    print(f"{Path(model).name} at {theirs.imgsz}, Ultralytics {ultralytics.__version__}, {len(read)} photos")
    print(f"{'ms for a photo':28}   ours  Ultralytics  ratio  without their NMS   objects")
    theirs.args.retina_masks = True
    compare("as they are (target: 0.5)", read, ours, theirs)
    for width, height in ((1280, 720), (1920, 1080), (2000, 1500)):
        large = [cv2.resize(photo, (width, height)) for photo in read[: len(read) // 4 + 1]]
        compare(f"enlarged to {width}x{height}", large, ours, theirs)
    if ours.folder.interface["task"] == "segment":
        theirs.args.retina_masks = False
        compare("their masks at input size", read, ours, theirs)


if __name__ == "__main__":
    main(*sys.argv[1:])
