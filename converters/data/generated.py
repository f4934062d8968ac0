"""Generated inputs serve the checks that must not depend on the user's data."""

from collections.abc import Mapping

import numpy as np

from converters.graph.interface import Input, Interface, Size
from converters.predictor.runner import Arrays


def probe(interface: Interface, size: Size = "opt", seed: int = 0) -> Arrays:
    """Seeded values for every input. Each sample of a batch differs from the others."""
    rng = np.random.default_rng(seed)
    return {spec.name: _values(spec, interface.shape_at(spec, size), rng) for spec in interface.inputs}


def probes(interface: Interface) -> list[Arrays]:
    """Two sets of inputs: one at the smallest shapes and one at the largest."""
    return [probe(interface, "min", seed=0), probe(interface, "max", seed=1)]


def as_fed(interface: Interface, highest: Mapping[str, float] | None = None) -> Interface:
    """With 0..255 as the range of each picture that the config says nothing of.

    That is what a bundle feeds it, and what image files give. `highest` replaces the 255, by input.
    """
    inputs = tuple(
        spec.model_copy(update={"range": (0.0, (highest or {}).get(spec.name, 255.0))})
        if spec.layout and not (spec.preprocess or spec.range)
        else spec
        for spec in interface.inputs
    )
    return interface.model_copy(update={"inputs": inputs})


def _values(spec: Input, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    dtype = np.dtype(spec.dtype)
    if dtype.kind != "f" and not spec.layout:
        # 0 and 1 are valid as token ids, segment ids and masks alike.
        low, high = spec.range or (0, 255 if dtype == np.uint8 else 1)
        values = rng.integers(int(low), int(high), shape, endpoint=True)
        if (low, high) == (0, 1) and len(shape) > 1 and shape[-1] > 1:
            # Attention over a wholly masked row is undefined, and runtimes disagree on it.
            values[..., 0], values[..., -1] = 1, 0
        return values.astype(dtype)
    unit = _picture(shape, spec.layout, rng) if spec.layout else rng.random(shape, dtype=np.float32)
    return as_input(unit, spec)


def as_input(unit: np.ndarray, spec: Input) -> np.ndarray:
    """Values of 0..1, in the input's layout, brought to the input's own scale and type."""
    dtype = np.dtype(spec.dtype)
    if spec.preprocess and spec.layout and not spec.range:
        channels = (-1, 1, 1) if spec.layout == "nchw" else (-1,)
        mean, std = (np.reshape(values, channels) for values in (spec.preprocess.mean, spec.preprocess.std))
        return ((np.rint(unit * 255) - mean) / std).astype(dtype)
    low, high = spec.range or ((-1, 1) if dtype.kind == "f" else (0, 255))
    return np.asarray(low + unit * (high - low)).astype(dtype)


def _picture(shape: tuple[int, ...], layout: str, rng: np.random.Generator) -> np.ndarray:
    """Patches of several sizes in 0..1. Pooling averages plain noise away, so all such images look alike."""
    count, channels, height, width = shape if layout == "nchw" else (shape[0], shape[3], *shape[1:3])
    picture = np.zeros((count, channels, height, width), np.float32)
    for cells, weight in ((2, 0.35), (5, 0.3), (17, 0.2), (max(height, width), 0.15)):
        # A square grid for a line camera's strip would take far more memory than the picture.
        grid = [min(cells, max(4 * side, 64)) for side in (height, width)]
        patches = rng.random((count, channels, *grid), dtype=np.float32)
        rows, columns = np.arange(height) * grid[0] // height, np.arange(width) * grid[1] // width
        picture += weight * patches[:, :, rows][:, :, :, columns]
    return picture if layout == "nchw" else np.ascontiguousarray(picture.transpose(0, 2, 3, 1))
