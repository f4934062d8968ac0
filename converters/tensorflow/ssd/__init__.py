"""This package repairs the SSDs of TensorFlow's Object Detection API.

    image ─ loop: resize ─ backbone ─ decode ─ loop: NMS for each class ─ detections
    pixels ─ a·x + b ───── backbone ─ decode ─ one batched NMS ────────── detections

The graph's structure says where to cut. What lies outside the cuts is measured, by feeding known values
through the original graph, so it does not matter how a release of the API spells it.

An SSD comes as a GraphDef or as tf2onnx's ONNX. `worker/ssd/` and `converters/onnx/ssd/` each show their form
as a `SourceGraph` and cut its backbone out. All else is here, and is the same for both. The modules that
search and measure also run in TensorFlow's process, so they keep to NumPy and Python 3.7. `head.py` and
`repair.py` build and prove the result, in ours.
"""
