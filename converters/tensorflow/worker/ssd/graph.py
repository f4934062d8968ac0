"""This module opens an SSD in a GraphDef for measuring, and says which tensors the repair keeps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from converters.errors import Unsupported
from converters.tensorflow.ssd.cut_points import BOXES, ENCODINGS, SourceGraph
from converters.tensorflow.ssd.measuring import Ssd
from converters.tensorflow.ssd.structure import find_cut_points, origin
from converters.tensorflow.wiring import GraphDef, node_name
from converters.tensorflow.worker.graph_index import GraphIndex, make_placeholder
from converters.tensorflow.worker.inference import Inference, Port
from converters.tensorflow.worker.inlining import inlined
from converters.tensorflow.worker.network import Runner, first_line
from converters.tensorflow.worker.ssd.backbone import cut_backbone


class SsdGraph:
    """This is an SSD in a GraphDef. Any other, or a replaced part in `asked`, raises `Unsupported`."""

    def __init__(
        self, inference: Inference, shape: Sequence[int | str] | None, asked: Sequence[Port]
    ) -> None:
        self._inference, self._image = inference, inference.inputs[0]
        if len(inference.inputs) > 1 or len(self._image.shape or "NHWC") != 4:
            raise Unsupported("its input is not one batch of pictures")
        channels = (self._image.shape or [None])[-1] or 3
        as_it_is = self._is_open()
        graph_def = inference.graph_def if as_it_is else self._opened_up(channels)
        self._index = index = GraphIndex(graph_def)
        cuts = find_cut_points(index, self._image.tensor)
        self._runner = inference.network.original if as_it_is else Runner(graph_def)
        numeric = [port for port in inference.outputs if port.dtype != "string"]
        outputs = {port.name: origin(index, port.tensor) for port in numeric}
        size = (self._image.shape or [])[1:3]
        self.ssd = Ssd(SourceGraph(self._image.name, size, channels, cuts, outputs, self._run), shape)
        self.places = {port.name: self._place_of(port) for port in asked}
        """Each output that is asked for → a detection output, `BOXES`, or a tensor of the backbone."""

    def backbone(self, results: Sequence[str]) -> GraphDef:
        return cut_backbone(self._index, self.ssd, results)

    def observe(self, picture: np.ndarray, tensors: Sequence[str], names: Sequence[str]) -> list[np.ndarray]:
        """Inner tensors, then outputs. Those are the source's own, if it takes a picture of this size."""
        by_name = {port.name: port for port in self._inference.outputs}
        ports, batch = [by_name[name] for name in names], picture[None].astype(self._image.dtype)
        is_copy = self._runner is not self._inference.network.original
        if is_copy and tf.TensorShape(self._image.shape).is_compatible_with(batch.shape):
            outputs = self._inference.expected({self._image.name: batch}, ports)
            return [*self._run(picture, {}, tensors), *outputs]
        return self._run(picture, {}, [*tensors, *(port.tensor for port in ports)])

    def _is_open(self) -> bool:
        """Whether the source, which is loaded already, can be run in parts and on any size of picture."""
        inference, network, image = self._inference, self._inference.network, self._image
        flat = isinstance(network.original, Runner) and not network.graph_def.library.function
        edited = inference.pins or inference.outside or image.tensor != image.source
        return flat and not edited and not any((image.shape or [])[1:3])

    def _opened_up(self, channels: int) -> GraphDef:
        """A flat copy that takes pictures of any size."""
        keep = [port.tensor for port in self._inference.outputs]
        graph_def = tf.compat.v1.GraphDef()
        graph_def.CopyFrom(inlined(self._inference.graph_def, keep, flatten_loops=True))
        for node in graph_def.node:
            node.attr.pop("_output_shapes", None)
            if node.name == node_name(self._image.tensor):
                make_placeholder(node, self._image.dtype, [None, None, None, channels])
        return graph_def

    def _run(
        self, picture: np.ndarray, replaced: Mapping[str, np.ndarray], tensors: Sequence[str]
    ) -> list[np.ndarray]:
        feeds = {**self._inference.outside, self._image.tensor: picture[None], **replaced}
        try:
            return self._runner.run(feeds, tensors)
        except (tf.errors.OpError, ValueError) as error:
            raise Unsupported(f"TensorFlow cannot run it in parts: {first_line(error)}") from error

    def _place_of(self, port: Port) -> str:
        index, ssd = self._index, self.ssd
        tensor = origin(index, port.tensor)
        for role, name in ssd.rules.roles.items():
            if ssd.source.outputs[name] == tensor:
                return role
        is_boxes = origin(index, tensor, ("Identity", "Squeeze", "ExpandDims")) == ssd.tensors[BOXES]
        if is_boxes and len(port.shape or "NA4") == 3 and ssd.resizer.size == ssd.resizer.canvas:
            return BOXES
        decoder = index.downstream(node.name for node in index.readers[node_name(ssd.tensors[ENCODINGS])])
        kept = index.downstream([ssd.source.cuts.entry]) - ssd.source.cuts.suppressed - decoder
        if node_name(tensor) not in kept:
            raise Unsupported(f"`outputs` names '{port.name}', which is in the part that the repair replaces")
        return tensor
