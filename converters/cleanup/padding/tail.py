"""This module runs the end of a graph on inputs from which it selects something.

A detector finds nothing in generated pictures, and two empty results always agree. So a graph is cut behind
its last weighted layers, and is fed those layers' results with more and more noise.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from converters.evaluate.runtime import Session
from converters.graph.cutting import prune, with_outputs
from converters.graph.retyping import to_float32
from converters.predictor.runner import Arrays

Part = Callable[[Arrays], Arrays]

NOTHING_SELECTED = "nothing was selected from any generated input"
ENOUGH_SAMPLES = 4
_NOISE = (0, 0.25, 0.5, 0.75, 1, 1.4, 2, 2.8, 4, 5.6, 8, 12)


def noisy(feeds: Sequence[Arrays], seen: Sequence[Arrays]) -> Iterator[Arrays]:
    """Feeds for a cut graph. `seen` holds the tensors at the cut for each of the graph's own `feeds`."""
    rng = np.random.default_rng(0)
    for step, strength in enumerate(_NOISE):
        cut = seen[step % len(seen)]
        sample = feeds[step % len(seen)] | cut
        for name, array in cut.items():
            if array.dtype.kind == "f" and array.size:
                spread = strength * max(float(array.std(dtype=np.float64)), 1)
                sample[name] = np.asarray(array + rng.normal(0, spread, array.shape), array.dtype)
        yield sample


def cut_at(model: ir.Model, cut: Arrays, outputs: Sequence[str]) -> Part:
    """Runs the part of the graph behind these tensors. It takes them beside the graph's own inputs.

    It runs in float32. ONNX Runtime rounds to float16 only between some nodes, so two sound float16 graphs
    put other scores over a threshold, and sort them in other ways.
    """
    part = with_outputs(model, outputs, {name: ir.DataType.from_numpy(cut[name].dtype) for name in cut})
    prune(part)
    to_float32(part, ir.DataType.FLOAT16)
    session = Session(part, optimize=False)
    types = {value.name or "": value.dtype.numpy() for value in part.graph.inputs if value.dtype}
    return lambda feeds: session.run({name: array.astype(types[name]) for name, array in feeds.items()})
