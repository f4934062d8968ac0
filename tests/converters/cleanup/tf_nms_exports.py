"""Small detectors that end in TensorFlow's NMS. Run as a script, since it imports TensorFlow."""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf2onnx

WEIGHTS = np.random.default_rng(0).normal(0, 0.1, (4, 4, 3, 7)).astype(np.float32)
BIAS = np.float32([0, 0, 0, 0, -3, -3, -3])
LIMITS = {"max_output_size": 10, "iou_threshold": 0.4, "score_threshold": 0.5}


def plain(boxes, scores):
    return tf.gather(boxes[0], tf.image.non_max_suppression(boxes[0], scores[0, :, 0], **LIMITS))


def with_scores(boxes, scores):
    return tf.image.non_max_suppression_with_scores(boxes[0], scores[0, :, 0], **LIMITS)


def padded(boxes, scores):
    options = LIMITS | {"pad_to_max_output_size": True}
    return tuple(tf.raw_ops.NonMaxSuppressionV4(boxes=boxes[0], scores=scores[0, :, 0], **options))


def per_image(boxes, scores):
    def one(image):
        rows = plain(image[0][None], image[1][None])
        return tf.pad(rows, [[0, 10 - tf.shape(rows)[0]], [0, 0]])

    return tf.map_fn(one, (boxes, scores), fn_output_signature=tf.float32)


def combined(boxes, scores):
    return tuple(tf.image.combined_non_max_suppression(boxes[:, :, None], scores, 5, 10, 0.4, 0.5))


def roomy(boxes, scores):
    """It has more rows than its classes can fill."""
    return tuple(tf.image.combined_non_max_suppression(boxes[:, :, None], scores, 2, 10, 0.4, 0.5))


def export(ending, path):
    @tf.function
    def detector(x):
        raw = tf.sigmoid(tf.reshape(tf.nn.conv2d(x, WEIGHTS, 4, "VALID") + BIAS, [-1, 64, 7]))
        return ending(raw[..., :4], raw[..., 4:])

    picture = tf.TensorSpec([None if ending is per_image else 1, 32, 32, 3], name="x")
    tf2onnx.convert.from_function(detector, [picture], opset=13, output_path=str(path))


if __name__ == "__main__":
    for each in (plain, with_scores, padded, per_image, combined, roomy):
        export(each, Path(sys.argv[1]) / f"{each.__name__}.onnx")
