"""This module runs an SSD in an ONNX graph in parts for measuring, and cuts its backbone out."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from converters.errors import Unsupported
from converters.evaluate.runtime import CannotRun, Session
from converters.frontends.inputs import infer_layout
from converters.graph.cutting import extract, with_outputs
from converters.graph.editing import Builder
from converters.graph.files import describe
from converters.graph.names import name_of, tensors_of
from converters.graph.shapes import forget_shapes
from converters.heads.nms.node import LOWEST_OPSET
from converters.onnx.ssd.view import OnnxView
from converters.tensorflow.messages import Conversion
from converters.tensorflow.planning import Planner
from converters.tensorflow.ssd.cut_points import SourceGraph
from converters.tensorflow.ssd.measuring import Ssd
from converters.tensorflow.ssd.reference import run_original
from converters.tensorflow.ssd.structure import find_cut_points
from converters.tensorflow.wiring import node_name, short_name


def may_be_ssd(model: ir.Model) -> bool:
    """Other detectors have an NMS too, and their owners need not hear why they are not this kind."""
    named = any("num_detections" in name_of(value) for value in model.graph.outputs)
    suppresses = any(node.op_type == "NonMaxSuppression" for node in model.graph.all_nodes())
    return suppresses and (named or model.producer_name == "tf2onnx")


class OnnxSsd:
    """This is an SSD in ONNX. Any other graph raises `Unsupported`. `model` is never changed."""

    def __init__(self, model: ir.Model, shape: Sequence[int | str] | None) -> None:
        image = describe(model.graph.inputs[0])
        layout = infer_layout(image.shape, image.dtype, "nhwc")
        if len(model.graph.inputs) > 1 or layout is None:
            raise Unsupported("its input is not one batch of pictures")
        if model.opset_imports[""] < LOWEST_OPSET:
            raise Unsupported(f"its opset is below {LOWEST_OPSET}")
        # Its shapes may hold for one size of picture only.
        self._model = model = model.clone()
        forget_shapes(model)
        model.graph.inputs[0].shape = ir.Shape([None] * 4)
        self._image, self._layout = image, layout
        self._sessions: dict[tuple[tuple[str, ...], tuple[str, ...]], Session] = {}
        self._view = view = OnnxView(model)
        cuts = find_cut_points(view, view.tensor(model.graph.inputs[0]))
        self._entry = cuts.entry
        self._outputs = {short_name(name_of(value)): view.tensor(value) for value in model.graph.outputs}
        channels, *size = image.shape[1:] if layout == "nchw" else (image.shape[3], *image.shape[1:3])
        source = SourceGraph(short_name(image.name), size, int(channels), cuts, self._outputs, self._run)
        self.ssd = Ssd(source, shape)

    def convert(self, planner: Planner) -> tuple[ir.Model, Conversion]:
        """Gives what TensorFlow's process would for the graph that this one was made from."""
        facts, expected = run_original(self.ssd, planner.settle, self._observe, {}, self._outputs)
        return self._backbone(), Conversion(list(self.ssd.backbone_outputs), None, expected, ssd=facts)

    def _observe(self, picture: np.ndarray, tensors: Sequence[str], names: Sequence[str]) -> list[np.ndarray]:
        return self._run(picture, {}, [*tensors, *(self._outputs[name] for name in names)])

    def _names(self, tensors: Iterable[str]) -> tuple[str, ...]:
        """What the ONNX graph calls these tensors of the view."""
        return tuple(name_of(self._view.values[tensor]) for tensor in tensors)

    def _backbone(self) -> ir.Model:
        """The graph between the cuts, for any batch."""
        ssd, view, entry = self.ssd, self._view, self._entry
        active = view.downstream([entry]) - {node_name(entry)}
        kept = view.upstream(ssd.backbone_outputs.values())
        reshapes = [name + ":0" for name, node in kept.items() if node.op == "Reshape" and name in active]
        model = self._model.clone()
        values, build = tensors_of(model), Builder(model.graph, "backbone")
        for name, result in zip(self._names(reshapes), ssd.evaluate(reshapes), strict=True):
            if (node := values[name].producer()) and node.op_type == "Reshape":
                node.replace_input_with(1, build.at(node).constant([-1, *result.shape[1:]]))
        # Copies, since one tensor may be both the logits and the scores.
        ends = zip(ssd.backbone_outputs, self._names(ssd.backbone_outputs.values()), strict=True)
        results = [
            Builder(model.graph, role, taken=build.taken).op("Identity", values[end]) for role, end in ends
        ]
        try:
            return extract(model, self._names([entry]), results)
        except ValueError as error:
            raise Unsupported("its backbone reads the input in more than one way") from error

    def _run(
        self, picture: np.ndarray, replaced: Mapping[str, np.ndarray], tensors: Sequence[str]
    ) -> list[np.ndarray]:
        fed, fetched = self._names(replaced), self._names(tensors)
        batch = (picture.transpose(2, 0, 1) if self._layout == "nchw" else picture)[None]
        feeds = dict(zip(fed, replaced.values(), strict=True))
        feeds[self._image.name] = batch.astype(self._image.dtype)
        try:
            if (fed, fetched) not in self._sessions:
                part = with_outputs(self._model, fetched, dict.fromkeys(fed, ir.DataType.FLOAT))
                self._sessions[fed, fetched] = Session(part, optimize=False)
            results = self._sessions[fed, fetched].run(feeds)
        except CannotRun as error:
            raise Unsupported("ONNX Runtime cannot run it in parts") from error
        if list(tensors) == [self._entry]:  # tf2onnx has made the backbone's input NCHW
            return [results[fetched[0]].transpose(0, 2, 3, 1)]
        return [results[name] for name in fetched]
