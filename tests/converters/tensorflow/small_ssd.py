"""Small SSDs with the wiring of the Object Detection API's exports, and none of their names.

These run in TensorFlow's process: call them through `Worker.make("small_ssd:...")`.
"""

from dataclasses import dataclass
from unittest import mock

import numpy as np
import tensorflow as tf
import tf2onnx.convert

from tests.converters.tensorflow.graph_models import tf1_graph, write_frozen

v1 = tf.compat.v1
OUTPUTS = ("detection_boxes", "detection_scores", "detection_classes", "num_detections")


@dataclass(frozen=True)
class Design:
    form: str = "frozen"
    """frozen (TF1), saved_model (TF2, batch 1), batched (TF2, any batch) or frozen_tf2."""
    size: tuple = (48, 64)
    classes: int = 3
    normalise: str = "mobilenet"
    resizer: str = "fixed"
    fpn: bool = False
    branches: str = ""
    """Adds an Inception-like block: `convolutions`, or `pooling` for one with a MaxPool too."""
    scales: tuple = (10, 10, 5, 5)
    coder: str = "centre_size"
    score_function: str = "sigmoid"
    background: bool = True
    bias: float = 0.0
    nms: str = "clip_after"
    """clip_after, clip_before (the zoo of 2018), agnostic, combined, soft or two_stage."""
    score: float = 0.3
    iou: float = 0.6
    per_class: int = 20
    total: int = 30
    hidden_class: int = -1
    """Left out after NMS, as are boxes lower than `lowest`. The API does neither."""
    lowest: float = 0.0
    input_shape: tuple = (None, None, None, 3)


def make(path, **choices):
    design = Design(**choices)
    if design.form == "frozen":
        with tf1_graph() as graph:
            for name, tensor in _detector(
                v1.placeholder(tf.uint8, design.input_shape, "image_tensor"), design
            ).items():
                tf.identity(tensor, name)
        return write_frozen(graph, path)
    shape = [None if design.form == "batched" else 1, None, None, 3]
    function = tf.function(lambda input_tensor: _detector(input_tensor, design), autograph=False)
    concrete = function.get_concrete_function(tf.TensorSpec(shape, tf.uint8, "input_tensor"))
    if design.form == "frozen_tf2":
        return write_frozen(concrete.graph, path)
    return tf.saved_model.save(tf.Module(), path, signatures=concrete)


def as_tf1_saved_model(frozen, folder):
    """Wraps a frozen SSD as the TF1 zoo does: no variables, and `image_tensor:0` under the key `inputs`."""
    with tf.Graph().as_default() as graph, v1.Session() as session, tf.io.gfile.GFile(frozen, "rb") as file:
        tf.import_graph_def(v1.GraphDef.FromString(file.read()), name="")
        outputs = {name: graph.get_tensor_by_name(f"{name}:0") for name in OUTPUTS}
        v1.saved_model.simple_save(
            session, folder, {"inputs": graph.get_tensor_by_name("image_tensor:0")}, outputs
        )


def as_onnx(model, path):
    """Converts it as its users do."""
    ends = ["--inputs", "image_tensor:0", "--outputs", ",".join(f"{name}:0" for name in OUTPUTS)]
    source = ["--saved-model", model] if tf.io.gfile.isdir(model) else ["--graphdef", model, *ends]
    with mock.patch("sys.argv", ["tf2onnx", *source, "--opset", "13", "--output", path]):
        tf2onnx.convert.main()


def detections(model, pictures, results):
    """Saves TensorFlow's own detections for an .npy file of uint8 NHWC pictures."""
    batch = np.load(pictures)
    if tf.io.gfile.isdir(model):
        loaded = tf.saved_model.load(model)
        found = [loaded.signatures["serving_default"](tf.constant(picture[None])) for picture in batch]
        return np.savez(results, **{name: np.concatenate([each[name] for each in found]) for name in OUTPUTS})
    with tf.Graph().as_default(), v1.Session() as session, tf.io.gfile.GFile(model, "rb") as file:
        tf.import_graph_def(v1.GraphDef.FromString(file.read()), name="")
        return np.savez(
            results, **session.run({name: f"{name}:0" for name in OUTPUTS}, {"image_tensor:0": batch})
        )


def _each(function, tensors, types):
    """Like the API, this unrolls the loop when the batch is known."""
    if tensors[0].shape[0] is None:
        return tf.map_fn(lambda items: function(*items), tensors, fn_output_signature=types)
    results = [function(*items) for items in zip(*map(tf.unstack, tensors), strict=True)]
    return [tf.stack(parts) for parts in zip(*results, strict=True)]


def _detector(images, design):
    pixels = tf.cast(images, tf.float32)
    normalise = {
        "mobilenet": lambda x: 2 / 255 * x - 1,
        "resnet": lambda x: x - [[[123.68, 116.779, 103.939]]],
        "gray": lambda x: tf.image.rgb_to_grayscale(x) / 255,
        "standardise": lambda x: (x - tf.reduce_mean(x, [1, 2], keepdims=True)) / 64,
    }[design.normalise]
    resized, filled = _each(lambda image: _resized(image, design), [normalise(pixels)], [tf.float32] * 2)
    encodings, logits, anchors = _predictions(resized, design)
    boxes = _decoded(encodings, anchors, design)
    scores = {"sigmoid": tf.sigmoid, "softmax": tf.nn.softmax}[design.score_function](logits * 0.5)
    classes = tf.slice(scores, [0, 0, 1], [-1, -1, -1]) if design.background else scores
    if design.nms == "combined":
        limits = (design.per_class, design.total, design.iou, design.score)
        found = list(tf.image.combined_non_max_suppression(boxes[:, :, None], classes, *limits))
    else:
        found = _each(
            lambda *one: _suppressed(*one, design), [boxes, classes, filled], [tf.float32] * 3 + [tf.int32]
        )
    if design.nms == "two_stage":
        crops = tf.image.crop_and_resize(resized, found[0][0], tf.zeros(design.total, tf.int32), (4, 4))
        found[1] = found[1] * tf.sigmoid(tf.reduce_mean(crops, [1, 2, 3]))
    outputs = dict(
        zip(OUTPUTS, [found[0], found[1], found[2] + 1, tf.cast(found[3], tf.float32)], strict=True)
    )
    return outputs | {"raw_detection_boxes": boxes, "raw_detection_scores": scores}


def _resized(image, design):
    """The picture, and the share of it that is not padding."""
    if design.resizer == "identity":
        return [image, tf.ones(2)]
    if design.resizer == "fixed":
        return [v1.image.resize_bilinear(image[None], design.size)[0], tf.ones(2)]
    inner = v1.image.resize(image, design.size, preserve_aspect_ratio=True)
    padded = tf.pad(
        inner, [[0, design.size[0] - tf.shape(inner)[0]], [0, design.size[1] - tf.shape(inner)[1]], [0, 0]]
    )
    padded.set_shape([*design.size, 3])
    return [padded, tf.cast(tf.shape(inner)[:2], tf.float32) / design.size]


def _predictions(images, design):
    random = np.random.default_rng(0)
    batch = images.shape[0] or tf.shape(images)[0]

    def conv(x, channels, stride=1, gain=1.0):
        kernel = random.normal(0, gain / np.sqrt(9 * x.shape[3]), (3, 3, x.shape[3], channels))
        return tf.nn.conv2d(x, kernel.astype(np.float32), stride, "SAME")

    def block(x, stride, gain=2.0):
        scale, offset, mean, variance = random.uniform(0.5, 1, (4, 8)).astype(np.float32)
        normalised = v1.nn.fused_batch_norm(
            conv(x, 8, stride, gain), scale, offset, mean, variance, is_training=False
        )
        return tf.nn.relu6(normalised[0])

    fine = block(block(images, 2, 0.04 if design.normalise == "resnet" else 4), 4)
    if design.branches:
        fine = _branched(fine, random, design.branches == "pooling")
    coarse = block(fine, 2)
    if design.fpn:
        stacked = tf.stack([tf.stack([coarse] * 2, axis=3)] * 2, axis=2)
        fine += tf.reshape(stacked, [batch, *fine.shape[1:]])
    encodings, logits, anchors, columns = [], [], [], design.classes + design.background
    for features, side in ((fine, 0.3), (coarse, 0.6)):
        encodings.append(tf.reshape(conv(features, 2 * 4), [batch, -1, 1, 4]))
        logits.append(tf.reshape(conv(features, 2 * columns, gain=2) + design.bias, [batch, -1, columns]))
        rows, across = features.shape[1:3]
        for y, x, ratio in np.ndindex(rows, across, 2):
            anchors.append([(y + 0.5) / rows, (x + 0.5) / across, side * 1.3**ratio, side / 1.3**ratio])
    return tf.squeeze(tf.concat(encodings, 1), 2), tf.concat(logits, 1), np.array(anchors, np.float32)


def _branched(x, random, pools):
    def weights(*shape):
        return random.normal(0, 0.2, shape).astype(np.float32)

    doubled = tf.nn.depthwise_conv2d(x, weights(2, 3, 8, 2), [1] * 4, "SAME")
    dilated = tf.nn.conv2d(x, weights(3, 2, 8, 8), 1, "SAME", dilations=2)
    grouped = tf.nn.conv2d(x, weights(1, 1, 4, 8), 1, "VALID")
    shared = tf.nn.bias_add(grouped, weights(8)) * tf.sigmoid(grouped) - weights(x.shape[2], 1)
    parts = [tf.nn.relu(doubled), (dilated + x) / (2 + weights(8)), shared]
    return tf.concat([*parts, tf.nn.max_pool2d(x, 3, 1, "SAME")] if pools else parts, -1)


def _decoded(encodings, anchors, design):
    batch = encodings.shape[0] or tf.shape(encodings)[0]
    y, x, height, width = tf.unstack(tf.transpose(tf.tile(anchors, [batch, 1])))
    parts = tf.unstack(tf.transpose(tf.reshape(encodings, [-1, 4])))
    ty, tx, th, tw = (part / scale for part, scale in zip(parts, design.scales, strict=True))
    if design.coder == "x_first":
        ty, tx, th, tw = tx, ty, tw, th
    y, x, height, width = ty * height + y, tx * width + x, tf.exp(th) * height, tf.exp(tw) * width
    corners = tf.stack([y - height / 2, x - width / 2, y + height / 2, x + width / 2])
    return tf.reshape(tf.transpose(corners), [batch, len(anchors), 4])


def _clipped(fields, window):
    """Clips the boxes, which are the first field, and drops those that are left with no area."""
    corners = tf.split(fields[0], 4, axis=1)
    y1, x1, y2, x2 = (tf.maximum(tf.minimum(each, window[at % 2]), 0.0) for at, each in enumerate(corners))
    boxes = tf.concat([y1, x1, y2, x2], 1) / tf.tile(window, [2])
    return _picked([boxes, *fields[1:]], tf.reshape(tf.where(tf.squeeze((y2 - y1) * (x2 - x1), 1) > 0), [-1]))


def _picked(fields, rows):
    return [tf.gather(field, rows) for field in fields]


def _suppressed(boxes, scores, window, design):
    if design.nms == "agnostic":
        groups = [[boxes, tf.reduce_max(scores, 1), tf.cast(tf.argmax(scores, 1), tf.float32)]]
    else:
        columns = [tf.reshape(tf.slice(scores, [0, at], [-1, 1]), [-1]) for at in range(design.classes)]
        groups = [[boxes, column, tf.zeros_like(column) + at] for at, column in enumerate(columns)]
    kept = []
    for fields in groups:
        if design.nms == "clip_before":
            fields = _clipped(_picked(fields, tf.reshape(tf.where(fields[1] > design.score), [-1])), window)
        most = tf.minimum(
            design.total if design.nms == "agnostic" else design.per_class, tf.shape(fields[0])[0]
        )
        common = {
            "boxes": fields[0],
            "scores": fields[1],
            "max_output_size": most,
            "iou_threshold": design.iou,
        }
        if design.nms == "clip_before":
            rows = tf.raw_ops.NonMaxSuppressionV2(**common)
        else:
            sigma = 0.5 if design.nms == "soft" else 0.0
            rows = tf.raw_ops.NonMaxSuppressionV5(
                **common, score_threshold=design.score, soft_nms_sigma=sigma
            )[0]
        kept.append(_picked(fields, rows))
    fields = [tf.concat(parts, 0) for parts in zip(*kept, strict=True)]
    if design.nms != "clip_before":
        fields = _clipped(fields, window)
    if design.hidden_class >= 0 or design.lowest:
        tall = fields[0][:, 2] - fields[0][:, 0] > design.lowest
        fields = _picked(fields, tf.where(tall & tf.not_equal(fields[2], design.hidden_class))[:, 0])
    count = tf.minimum(design.total, tf.shape(fields[1])[0])
    boxes, scores, classes = _picked(fields, tf.nn.top_k(fields[1], count).indices)
    spare = [[0, design.total - count]]
    boxes = tf.reshape(tf.pad(boxes, [*spare, [0, 0]]), [design.total, 4])
    return [boxes, *(tf.reshape(tf.pad(each, spare), [design.total]) for each in (scores, classes)), count]
