"""This module asks real Caffe what a network gives."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from converters.caffe.network import Network
from converters.caffe.prototxt import Field, Message
from converters.isolation.call import call_isolated
from converters.predictor.outputs import DETECTION_OUTPUTS
from converters.predictor.runner import Arrays


def caffe_results(
    network: Network, weights: Path | None, runs: Sequence[Arrays], python: str, detections_kept: int
) -> list[Arrays]:
    """The outputs for each set of feeds, with a DetectionOutput's rows as the four detection tensors."""
    tops = {name: (top.layer, top.blob) for name, top in network.outputs.items() if top.layer}
    with tempfile.TemporaryDirectory(prefix="enginery-") as folder:
        asked = {Path(folder, f"{at}.prototxt"): list(feeds.values()) for at, feeds in enumerate(runs)}
        for prototxt, feeds in zip(asked, runs, strict=True):
            prototxt.write_text(str(_deployed(network, feeds)), "utf-8")
        wanted = [(layer.name, blob) for layer, blob in tops.values()]
        arguments = {"weights": weights, "runs": asked, "wanted": wanted}
        given = call_isolated("converters.caffe.child:run_caffe", arguments, python)
    results = []
    for blobs, arrays in zip(given, asked.values(), strict=True):
        outputs: Arrays = {}
        for name, (layer, blob) in tops.items():
            if layer.type == "DetectionOutput":
                outputs |= as_detections(blobs[layer.name, blob], len(arrays[0]), detections_kept)
            else:
                outputs[name] = blobs[layer.name, blob]
        results.append(outputs)
    return results


def as_detections(rows: np.ndarray, batch: int, kept: int) -> Arrays:
    """SSD gives rows of image, class, score, x1, y1, x2, y2, and a class of -1 where it found nothing."""
    rows = rows.reshape(-1, 7)
    table, counts = np.zeros((batch, kept, 7), np.float32), np.zeros((batch, 1), np.float32)
    for image in range(batch):
        own = rows[(rows[:, 0] == image) & (rows[:, 1] >= 0) & rows[:, 1:].any(axis=1)]
        own = own[np.argsort(-own[:, 2], kind="stable")][:kept]
        table[image, : len(own)], counts[image] = own, len(own)
    columns = table[..., [4, 3, 6, 5]], table[..., 2], table[..., 1], counts
    return dict(zip(DETECTION_OUTPUTS, columns, strict=True))


def _deployed(network: Network, feeds: Arrays) -> Message:
    """The layers that were converted, as the file has them, behind inputs of the feeds' shapes."""
    body = network.definition.body
    fields = body.named("state")
    for name, array in feeds.items():
        dims = Message(tuple(Field("dim", str(size), 0) for size in array.shape))
        fields += [Field("input", name, 0, quoted=True), Field("input_shape", dims, 0)]
    kept = {id(layer.body) for layer in network.steps}
    return Message((*fields, *(field for field in body.named("layer", "layers") if id(field.value) in kept)))
