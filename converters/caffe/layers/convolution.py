"""These layers are convolution and its relatives, in any number of dimensions."""

import math
from dataclasses import dataclass

import numpy as np

from converters.caffe.layer import Blob, Layer, Shape, caffe_layer, require, varies
from converters.caffe.parameters import Ints

_DEPTHWISE = ("ConvolutionDepthwise", "ConvolutionDepthWise", "DepthwiseConvolution")
_TYPES = ("Convolution", "Deconvolution", "Im2col", *_DEPTHWISE)


@dataclass(frozen=True)
class Window:
    kernel: Shape
    stride: Shape
    pad: Shape
    dilation: Shape

    def sizes(self, sizes: Shape, transposed: bool) -> Shape:
        result = []
        for size, kernel, stride, pad, dilation in zip(
            sizes, self.kernel, self.stride, self.pad, self.dilation, strict=True
        ):
            reach = dilation * (kernel - 1) + 1 - 2 * pad
            count = (size - 1) * stride + reach if transposed else (size - reach) // stride + 1
            result.append(size if varies(size) else count)
        return tuple(result)


def per_axis(
    name: str, values: Ints, height: int | None, width: int | None, axes: int, default: int
) -> Shape:
    """A setting that is given once, once for each axis, or as `name_h` and `name_w`."""
    if height is not None or width is not None:
        fault = f"has {name}_h or {name}_w, which need 2-D data and no other {name}"
        require(axes == 2 and not values, fault)
        values = (height or 0, width or 0)
    require(len(values) in (0, 1, axes), f"has {len(values)} values of {name} for {axes} spatial axes")
    sizes = values if len(values) == axes else (values or (default,)) * axes
    require(min(sizes) >= (0 if name == "pad" else 1), f"has a {name} of {list(sizes)}")
    return sizes


@caffe_layer(*_TYPES, block="convolution_param", no_effect=["force_nd_im2col"])
def convolution(
    layer: Layer,
    x: Blob,
    *others: Blob,
    num_output: int = 0,
    bias_term: bool = True,
    group: int | None = None,
    axis: int = 1,
    kernel_size: Ints = (),
    kernel_h: int | None = None,
    kernel_w: int | None = None,
    stride: Ints = (),
    stride_h: int | None = None,
    stride_w: int | None = None,
    pad: Ints = (),
    pad_h: int | None = None,
    pad_w: int | None = None,
    dilation: Ints = (),
) -> list[Blob]:
    """Several bottoms go through the same weights, each to its own top."""
    axis = x.axis(axis)
    channels, axes = x.shape[axis], x.rank - axis - 1
    require(axes, f"needs spatial axes, but its bottom has the shape {list(x.shape)}")
    require(all(other.shape == x.shape for other in others), "has bottoms of different shapes")
    window = Window(
        per_axis("kernel", kernel_size, kernel_h, kernel_w, axes, 0),
        per_axis("stride", stride, stride_h, stride_w, axes, 1),
        per_axis("pad", pad, pad_h, pad_w, axes, 0),
        per_axis("dilation", dilation, None, None, axes, 1),
    )
    if layer.text.type == "Im2col":
        group, area = channels, math.prod(window.kernel)
        num_output = channels * area
        weights = [np.tile(np.eye(area), (channels, 1)).reshape(num_output, 1, *window.kernel)]
    else:
        if layer.text.type in _DEPTHWISE:
            group, num_output = group if group and group > 1 else channels, num_output or channels
        group = 1 if group is None else group
        weights = _weights(layer, window, channels, num_output, group, bias_term)
    operands = [layer.operand(array) for array in weights]
    return [_convolved(layer, each, axis, window, operands, num_output, group) for each in (x, *others)]


def _weights(
    layer: Layer, window: Window, channels: int, outputs: int, group: int, biased: bool
) -> list[np.ndarray]:
    require(outputs > 0, "has no num_output")
    require(
        group > 0 and not channels % group and not outputs % group,
        f"cannot divide {channels} input and {outputs} output channels into {group} groups",
    )
    first, second = (channels, outputs) if layer.text.type == "Deconvolution" else (outputs, channels)
    kernels = layer.weights(first, second // group, *window.kernel)
    return [kernels, layer.weights(outputs)] if biased else [kernels]


def _convolved(
    layer: Layer, x: Blob, axis: int, window: Window, weights: list[object], outputs: int, group: int
) -> Blob:
    transposed = layer.text.type == "Deconvolution"
    leading, result = x.shape[:axis], (outputs, *window.sizes(x.shape[axis + 1 :], transposed))
    y = layer.op(
        "ConvTranspose" if transposed else "Conv",
        x if axis == 1 else layer.reshape(x, (math.prod(leading), *x.shape[axis:])),
        *weights,
        shape=(math.prod(leading), *result),
        kernel_shape=window.kernel,
        strides=window.stride,
        pads=window.pad * 2,
        dilations=window.dilation,
        group=group,
    )
    return y if axis == 1 else layer.reshape(y, (*leading, *result))
