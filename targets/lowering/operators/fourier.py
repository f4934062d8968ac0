"""These lowerings write a Fourier transform of fixed length as the linear map that it is."""

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder, input_of
from converters.graph.shapes import fixed_sizes
from targets.lowering.indices import reshaped, sizes_of
from targets.lowering.rewrite import Results, Target, keep_in_fp32, like, lowers
from targets.tracing.annotation import traced_constant

_LONGEST = 4096
"""The matrix of a complex signal then takes 256 MiB."""
_AXIS_BECAME_AN_INPUT = 20


def _matrix(given: int, parts: int, length: int, onesided: bool, inverse: bool) -> np.ndarray:
    """[samples, their parts, results, their parts]. A number's parts are its real and imaginary ones."""
    basis = np.eye(given)[:, None] * np.array([1, 1j])[:parts, None]
    if inverse and onesided:
        return np.fft.irfft(basis, length)[..., None]
    results = (np.fft.ifft if inverse else np.fft.fft)(basis, length)
    results = results[..., : length // 2 + 1] if onesided else results
    return np.stack([results.real, results.imag], axis=-1)


@lowers("DFT", detail="DFT as a MatMul")
def _transform(build: Builder, node: ir.Node, x: ir.Value, *, onesided: int = 0, inverse: int = 0) -> Results:
    sizes, settings = sizes_of(build, x), [input_of(node, index) for index in (1, 2)]
    length, named = known = list(map(traced_constant, settings))
    if not sizes or any(value and array is None for value, array in zip(settings, known, strict=True)):
        return None
    default = node.attributes.get_int("axis", 1 if build.opset < _AXIS_BECAME_AN_INPUT else -2)
    axis = (default if named is None else int(named.item())) % len(sizes)
    given, parts, last = sizes[axis], sizes[-1], len(sizes) - 1
    if not isinstance(given, int) or not isinstance(parts, int):
        return None
    count = (2 * given - 2 if inverse and onesided else given) if length is None else int(length.item())
    if max(given, count) > _LONGEST:
        return None
    matrix = _matrix(given, parts, count, bool(onesided), bool(inverse))
    others = [each for each in range(last) if each != axis]
    order = [*others, axis, last]
    rows = build.op("Reshape", build.op("Transpose", x, perm=order), [-1, given * parts])
    results = keep_in_fp32(build.op("MatMul", rows, like(x, matrix.reshape(given * parts, -1))))
    shaped = reshaped(build, results, [*(sizes[each] for each in others), *matrix.shape[2:]])
    return [build.op("Transpose", shaped, perm=np.argsort(order).tolist())]


def _is_refused(target: Target, node: ir.Node) -> bool:
    window = input_of(node, 2)
    return target.lacks(node) or (window is not None and traced_constant(window) is None)


@lowers("STFT", when=_is_refused, detail="STFT as a strided Conv")
def _short_time(build: Builder, node: ir.Node, x: ir.Value, step: ir.Value, *, onesided: int = 1) -> Results:
    window, stride, shape = input_of(node, 2), traced_constant(step), fixed_sizes(x)
    if window is not None:
        length = next(iter(fixed_sizes(window)), None)
    else:
        length = None if (given := traced_constant(input_of(node, 3))) is None else int(given.item())
    parts = shape[2] if len(shape) == 3 else 1
    if stride is None or not length or length > _LONGEST or not shape or not parts:
        return None
    matrix = _matrix(length, parts, length, bool(onesided), inverse=False)
    taps = matrix.transpose(2, 3, 1, 0).reshape(-1, parts, 1, length)
    if window is None or (fixed := traced_constant(window)) is not None:
        weights = build.constant(like(x, taps if window is None else taps * fixed))
    else:
        weights = build.op("Mul", like(x, taps), window)
    signal = build.op("Transpose", build.op("Reshape", x, [0, -1, 1, parts]), perm=[0, 3, 2, 1])
    frames = build.op("Conv", signal, weights, kernel_shape=[1, length], strides=[1, int(stride.item())])
    by_frame = build.op("Transpose", keep_in_fp32(frames), perm=[0, 3, 2, 1])
    return [build.op("Reshape", by_frame, [0, 0, *matrix.shape[2:]])]
