"""Centring moves a rectified tensor down by half its range, so that it uses the negative integers too.

    Conv ─ Relu ─ Q/DQ ─ Conv    →    Conv - m ─ Q/DQ ─ Conv + m × its weights' sum

TensorRT's formats are symmetric, which wastes the sign bit of what follows a ReLU; this puts it to use. With
`-m` at the format's lowest value, QuantizeLinear's saturation does the ReLU's work. Padding would stand for
`m` and not for zero, so the readers must have none.

In a float graph a Clip at `-m` stands for the saturation. It must never reach a builder: TensorRT 8.5 built
a wrong engine from it. So this is for Q/DQ alone, since with a cache TensorRT may decline to round a tensor.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from converters.graph.initializers import drop_if_unused
from converters.graph.names import name_of
from converters.graph.operators import op
from converters.graph.structure import readers
from converters.precision.record import LayerTuning
from converters.precision.structure import layers, rectifies
from converters.precision.tuning.adjustments import is_plain_conv, takes_a_shift


@dataclass(frozen=True)
class Centred:
    tensors: tuple[str, ...]
    """From the producer's result to the consumers' input."""
    consumers: tuple[str, ...]


def centrable(graph: ir.Graph) -> list[Centred]:
    by_node = {layer.node: layer for layer in layers(graph)}
    found = []
    for layer in by_node.values():
        if not (is_plain_conv(layer) and len(layer.tail) == 1 and rectifies(layer.tail[0])):
            continue
        tensors = [layer.node.outputs[0], layer.output]
        while [op(node) for node in readers(tensors[-1])] == ["MaxPool"]:
            tensors.append(readers(tensors[-1])[0].outputs[0])
        consumers = [by_node.get(node) for node in readers(tensors[-1])]
        private = all(value.graph is graph and not value.is_graph_output() for value in tensors)
        if (
            private
            and consumers
            and all(each and is_plain_conv(each) and takes_a_shift(each) for each in consumers)
        ):
            found.append(Centred(tuple(map(name_of, tensors)), tuple(c.name for c in consumers if c)))
    return found


def drop_clips(graph: ir.Graph, tuning: Mapping[str, LayerTuning]) -> None:
    """Takes the Clips out of a tuned graph that is about to get its Q/DQ nodes."""
    for layer in layers(graph):
        if layer.name in tuning and tuning[layer.name].output_shift:
            clip = layer.tail[0]
            bounds = clip.inputs[1:]
            layer.output.replace_all_uses_with(layer.node.outputs[0])
            graph.remove(clip, safe=True)
            for bound in bounds:
                drop_if_unused(bound)
