"""These layers map each value by itself."""

import math

from converters.caffe.layer import Blob, Layer, caffe_layer, require

_WITHOUT_SETTINGS = {"Sigmoid": "Sigmoid", "TanH": "Tanh", "AbsVal": "Abs", "BNLL": "Softplus"}


@caffe_layer("ReLU", block="relu_param")
def relu(layer: Layer, x: Blob, *, negative_slope: float = 0.0) -> Blob:
    return layer.op("LeakyRelu", x, alpha=negative_slope) if negative_slope else layer.op("Relu", x)


@caffe_layer("ReLU6", block=("relu6_param", "relu_param"))
def relu6(layer: Layer, x: Blob, *, negative_slope: float = 0.0) -> Blob:
    require(not negative_slope, "has a negative_slope, which some forks apply and others ignore")
    return layer.op("Clip", x, 0.0, 6.0)


@caffe_layer("PReLU", block="prelu_param")
def prelu(layer: Layer, x: Blob, *, channel_shared: bool = False) -> Blob:
    slopes = layer.weights() if channel_shared else layer.weights(x.shape[x.axis(1)])
    return layer.op("PRelu", x, slopes.reshape(-1, *[1] * (x.rank - 2)))


@caffe_layer("ELU", block="elu_param")
def elu(layer: Layer, x: Blob, *, alpha: float = 1.0) -> Blob:
    return layer.op("Elu", x, alpha=alpha)


@caffe_layer(*_WITHOUT_SETTINGS)
def without_settings(layer: Layer, x: Blob) -> Blob:
    return layer.op(_WITHOUT_SETTINGS[layer.text.type], x)


@caffe_layer("Swish", block="swish_param")
def swish(layer: Layer, x: Blob, *, beta: float = 1.0) -> Blob:
    return layer.op("Mul", x, layer.op("Sigmoid", layer.affine(x, beta)))


@caffe_layer("Clip", block="clip_param")
def clip(layer: Layer, x: Blob, *, min: float, max: float) -> Blob:
    return layer.op("Clip", x, min, max)


@caffe_layer("Threshold", block="threshold_param")
def threshold(layer: Layer, x: Blob, *, threshold: float = 0.0) -> Blob:
    return layer.op("Where", layer.op("Greater", x, threshold), 1.0, 0.0)


@caffe_layer("Power", block="power_param")
def power(layer: Layer, x: Blob, *, power: float = 1.0, scale: float = 1.0, shift: float = 0.0) -> Blob:
    base = layer.affine(x, scale, shift)
    return base if power == 1 else layer.op("Pow", base, power)


@caffe_layer("Exp", block="exp_param")
def exp(layer: Layer, x: Blob, *, base: float = -1.0, scale: float = 1.0, shift: float = 0.0) -> Blob:
    return layer.op("Exp", layer.affine(x, scale * _log(base), shift * _log(base)))


@caffe_layer("Log", block="log_param")
def log(layer: Layer, x: Blob, *, base: float = -1.0, scale: float = 1.0, shift: float = 0.0) -> Blob:
    require(base != 1, "has a base of 1")
    return layer.affine(layer.op("Log", layer.affine(x, scale, shift)), 1 / _log(base))


@caffe_layer("Dropout", block="dropout_param")
def dropout(layer: Layer, x: Blob, *, dropout_ratio: float = 0.5, scale_train: bool = True) -> Blob:
    """`scale_train: false` is Faster R-CNN's: it scales at test time instead."""
    return x if scale_train else layer.affine(x, 1 - dropout_ratio)


def _log(base: float) -> float:
    """A base of -1 stands for e."""
    require(base > 0 or base == -1, f"has a base of {base:g}")
    return 1.0 if base == -1 else math.log(base)
