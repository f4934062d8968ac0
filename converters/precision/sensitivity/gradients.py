"""One backward pass measures how far noise in each channel of every tensor moves the outputs.

The outputs' errors are weighted by the head, and summed with random signs. The mean square of that sum's
gradient is the diagonal of the Gauss-Newton matrix: independent noise of variance v in a channel adds v
times the channel's importance to the loss. A loss of 1 is about 1% of the task's metric.

Real errors are not independent: those of a flat region are all alike. So each tensor is also rounded on
trial, and its importance is raised by as much as those errors, times the gradient, add up.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx_ir as ir
from threadpoolctl import threadpool_limits

from converters.data.dataset import Batch, Sample
from converters.data.parallel import over_batches
from converters.evaluate.runtime import Session
from converters.graph.cutting import set_outputs
from converters.graph.editing import Builder, constant_of, required
from converters.graph.interface import Interface
from converters.graph.names import key, name_of, tensors_of
from converters.graph.structure import ancestors
from converters.precision.formats.number_format import NumberFormat
from converters.precision.quantization.placement import Placement
from converters.precision.sensitivity.derivatives import Call, gradient_of, random_signs, values_read
from converters.precision.structure import activations, channel_axis
from converters.predictor.runner import Arrays

NamedEdge = tuple[str, int, str]
"""A node, which of its inputs is meant, and the tensor that it reads there."""
Sums = dict[tuple[str, NamedEdge | str], np.ndarray]


@dataclass(frozen=True)
class Importances:
    """An importance is a number a channel: the squares of the gradient, summed over a sample's positions."""

    edges: dict[NamedEdge, np.ndarray] = field(default_factory=dict)
    """For the inputs that are rounded."""
    results: dict[str, np.ndarray] = field(default_factory=dict)
    """For the results of the quantized layers, before anything that is fused into them."""
    coherence: dict[str, float] = field(default_factory=dict)
    """By tensor: how many times its importance was raised, because its rounding errors add up."""

    @cached_property
    def tensors(self) -> dict[str, np.ndarray]:
        """For all the readers of a tensor together."""
        found: dict[str, np.ndarray] = {}
        for (_, _, name), amounts in self.edges.items():
            found[name] = found.get(name, 0) + amounts
        return found


@dataclass(frozen=True)
class Probe:
    """A probe says what to measure."""

    placement: Placement
    ranges: Mapping[str, float]
    """Those of the trial."""
    fmt: NumberFormat
    watched: Collection[str]
    error_weights: Callable[[Arrays], Arrays]
    """It takes the `watched` tensors of a batch, and says what an error in each value costs."""


def measure_importances(
    model: ir.Model, interface: Interface, samples: Sequence[Sample], probe: Probe
) -> Importances:
    backward, sums = _Backward(model, probe), Sums()
    with threadpool_limits(1):  # the batches take a core each
        for part in over_batches(backward.run, samples, interface, "finding the sensitive layers"):
            sums |= {name: sums.get(name, 0) + amounts / len(samples) for name, amounts in part.items()}
    found, plain = Importances(), dict[str, float]()
    for (kind, name), amounts in sums.items():
        if isinstance(name, str):
            found.results[name] = amounts
        elif kind == "edge":
            actual, if_independent = sums.get(("trial", name), np.zeros(2))
            found.edges[name] = amounts * (max(actual / if_independent, 1) if if_independent else 1)
            plain[name[2]] = plain.get(name[2], 0) + amounts.sum()
    found.coherence.update({name: found.tensors[name].sum() / each for name, each in plain.items() if each})
    return found


class _Backward:
    """It runs the graph forward in ONNX Runtime, for the values that the derivatives need, and then back."""

    def __init__(self, model: ir.Model, probe: Probe) -> None:
        self._probe, self._values = probe, tensors_of(model)
        self._live = set(activations(model.graph).values())
        read = [self._values[name] for name in probe.watched]
        needed = ancestors(read) & self._live
        self._nodes = [node for node in model.graph if not needed.isdisjoint(node.outputs)]
        self._edges = {(key(node), index) for node, index in probe.placement.edges}
        self._layers = {layer.name: layer for layer in probe.placement.layers}
        read += [value for node in self._nodes for value in values_read(node, self._live)]
        read += [required(*edge) for edge in probe.placement.edges]
        self._read = [value for value in dict.fromkeys(read) if constant_of(value) is None]
        unread = self._live.difference(self._read)
        touched = (value for node in self._nodes for value in (*node.inputs, *node.outputs))
        exposed = model.clone()
        build, copies = Builder(exposed.graph, "backward"), tensors_of(exposed)
        shaped = (value for value in dict.fromkeys(touched) if value and value in unread)
        shapes = {value: build.op("Shape", copies[name_of(value)]) for value in shaped}
        set_outputs(exposed, [*(copies[name_of(value)] for value in self._read), *shapes.values()])
        self._shapes = {value: name_of(shape) for value, shape in shapes.items()}
        self._session = Session(exposed, optimize=False, threads=1)

    @np.errstate(all="ignore")
    def run(self, batch: Batch) -> Sums:
        tensors, sums, gradients = self._forward(batch), Sums(), {}
        weights = self._probe.error_weights(
            {name: tensors[self._values[name]] for name in self._probe.watched}
        )
        for seed, (name, weight) in enumerate(weights.items(), int.from_bytes(batch.samples[0].digest[:4])):
            signs = random_signs(tensors[self._values[name]].shape, seed)
            gradients[self._values[name]] = signs * np.float32(weight * len(batch.samples) ** 0.5)
        for node in reversed(self._nodes):
            call = Call(node, tensors, [gradients.pop(value, None) for value in node.outputs])
            if all(each is None for each in call.gradients):
                continue
            if layer := self._layers.get(key(node)):
                rows = _rows(call.g, layer.channel_axis)
                sums["result", layer.name] = _products(rows, rows).sum(0)
            for index in (index for index, value in enumerate(node.inputs) if value in self._live):
                value, gradient = required(node, index), gradient_of(call, index)
                if not np.isfinite(gradient.sum()):  # as at the root of zero
                    gradient = np.nan_to_num(gradient, posinf=0, neginf=0)
                gradients[value] = gradients[value] + gradient if value in gradients else gradient
                if (key(node), index) in self._edges:
                    both = (_rows(each, channel_axis(value)) for each in (tensors[value], gradient))
                    sums |= self._at_edge((key(node), index, name_of(value)), *both)
            for value in node.outputs:
                tensors.pop(value, None)
        return sums

    def _forward(self, batch: Batch) -> dict[ir.Value, np.ndarray]:
        found = self._session.run(batch.feeds)
        hollow = {value: np.broadcast_to(np.float32(0), found[name]) for value, name in self._shapes.items()}
        return hollow | {value: found[name_of(value)] for value in self._read}

    def _at_edge(self, edge: NamedEdge, values: np.ndarray, gradient: np.ndarray) -> Sums:
        energies, fmt = _products(gradient, gradient), self._probe.fmt
        if not (limit := self._probe.ranges.get(edge[2])):
            return {("edge", edge): energies.sum(0)}
        steps = (values * np.float32(fmt.largest / limit)).clip(-fmt.largest, fmt.largest)
        errors = fmt.round(steps) - steps
        if_independent = energies / values.shape[2] * _products(errors, errors)
        trial = [np.square(_products(gradient, errors)).sum(), if_independent.sum()]
        return {("edge", edge): energies.sum(0), ("trial", edge): np.nan_to_num(trial, posinf=0)}


def _rows(tensor: np.ndarray, axis: int | None) -> np.ndarray:
    """As [sample, channel, position]."""
    tensor = np.atleast_1d(tensor)
    if axis is None or tensor.ndim == 1:
        return tensor.reshape(1, 1, -1)
    return np.moveaxis(tensor, axis, 1).reshape(len(tensor), tensor.shape[axis], -1)


def _products(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.einsum("ncp,ncp->nc", one, other).astype(np.float64)
