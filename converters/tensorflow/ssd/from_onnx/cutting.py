"""An SSD in an ONNX graph: runs it in parts for measuring, and cuts its backbone out."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from converters.errors import Unsupported
from converters.evaluate.runtime import CannotRun, Session
from converters.frontends.inputs import infer_layout
from converters.graph.editing import Builder
from converters.graph.files import describe
from converters.graph.interface import BATCH
from converters.heads.nms.node import LOWEST_OPSET
from converters.tensorflow.ssd.cut_points import Specimen
from converters.tensorflow.ssd.from_onnx.view import OnnxView
from converters.tensorflow.ssd.reading import Ssd
from converters.tensorflow.ssd.resizer import Resizer
from converters.tensorflow.ssd.structure import find_landmarks, suppressors_in
from converters.tensorflow.wiring import node_name, short_name


class OnnxSsd:
    """Raises `Unsupported` for a graph that is not one. `model` is never changed."""

    def __init__(self, model: ir.Model, shape: Sequence[int | str] | None) -> None:
        image = describe(model.graph.inputs[0])
        layout = infer_layout(image.shape, image.dtype, "nhwc")
        if len(model.graph.inputs) > 1 or layout is None:
            raise Unsupported("its input is not one batch of pictures")
        if model.opset_imports[""] < LOWEST_OPSET:
            raise Unsupported(f"its opset is below {LOWEST_OPSET}")
        self._model, self._layout = model, layout
        self._sessions: dict[tuple[tuple[str, ...], tuple[str, ...]], Session] = {}
        self._view = view = OnnxView(model)
        self._marks = find_landmarks(view, view.tensor(model.graph.inputs[0]))
        suppressed = view.downstream((node.name for node in suppressors_in(view)), stop_at=())
        self.outputs = {short_name(value.name or ""): view.tensor(value) for value in model.graph.outputs}
        detections = {name: each for name, each in self.outputs.items() if node_name(each) in suppressed}
        channels, *size = image.shape[1:] if layout == "nchw" else (image.shape[3], *image.shape[1:3])
        self.ssd = Ssd(
            Specimen(short_name(image.name), size, int(channels), self._marks, detections, self._run), shape
        )

    def observe(self, picture: np.ndarray, tensors: Sequence[str], names: Sequence[str]) -> list[np.ndarray]:
        outputs = [self.outputs[name] for name in names]
        return [*self._run(picture, {}, tensors), *self._run(picture, {}, outputs)]

    def backbone(self) -> ir.Model:
        """From NCHW pixels to the tensors of the seam, for any batch."""
        ssd, view = self.ssd, self._view
        active = view.downstream([self._marks.entry]) - {node_name(self._marks.entry)}
        kept = view.upstream(ssd.backbone_outputs.values())
        reshapes = [name + ":0" for name, node in kept.items() if node.op == "Reshape" and name in active]
        shapes = [result.shape for result in ssd.evaluate(reshapes)]

        model, find = self._copy()
        graph = model.graph
        build = Builder(graph, "normalise", before=graph[0])
        pixels = ir.val(build.name("pixels"), ir.DataType.FLOAT, [BATCH, *ssd.input_shape])
        results = [
            Builder(graph, role).op("Identity", find[each]) for role, each in ssd.backbone_outputs.items()
        ]
        graph.outputs[:] = results
        find[self._marks.entry].replace_all_uses_with(_normalised(build, pixels, ssd.resizer))
        for tensor, shape in zip(reshapes, shapes, strict=True):
            node = find[tensor].producer()
            if node and node.op_type == "Reshape":
                node.replace_input_with(1, build.at(node).constant([-1, *shape[1:]]))
        needed = _needed_for(results)
        if any(use.node in needed for use in graph.inputs[0].uses()):
            raise Unsupported("its backbone reads the input in more than one way")
        graph.remove([node for node in graph if node not in needed])
        graph.inputs[:] = [pixels]
        return model.clone()  # which forgets that the removed nodes read these

    def _copy(self) -> tuple[ir.Model, dict[str, ir.Value]]:
        """With no shapes, which may hold for one size of picture only; and its value for each tensor."""
        model = self._model.clone()
        for node in model.graph.all_nodes():
            for value in node.outputs:
                value.shape = None
        model.graph.inputs[0].shape = ir.Shape([None] * 4)
        by_name = {value.name: value for node in model.graph for value in node.outputs}
        return model, {
            tensor: by_name[each.name] for tensor, each in self._view.values.items() if each.name in by_name
        }

    def _session(self, replaced: tuple[str, ...], tensors: tuple[str, ...]) -> Session:
        if (replaced, tensors) not in self._sessions:
            model, find = self._copy()
            build = Builder(model.graph, "measured")
            model.graph.outputs[:] = [build.op("Identity", find[tensor]) for tensor in tensors]
            for tensor in replaced:
                model.graph.inputs.append(ir.val(f"fed/{tensor}", ir.DataType.FLOAT))
                find[tensor].replace_all_uses_with(model.graph.inputs[-1])
            common.RemoveUnusedNodesPass()(model)
            self._sessions[replaced, tensors] = Session(model, optimize=False)
        return self._sessions[replaced, tensors]

    def _run(
        self, picture: np.ndarray, replaced: Mapping[str, np.ndarray], tensors: Sequence[str]
    ) -> list[np.ndarray]:
        image = describe(self._model.graph.inputs[0])
        batch = (picture.transpose(2, 0, 1) if self._layout == "nchw" else picture)[None].astype(image.dtype)
        feeds = {image.name: batch} | {f"fed/{tensor}": value for tensor, value in replaced.items()}
        try:
            results = list(self._session(tuple(replaced), tuple(tensors)).run(feeds).values())
        except CannotRun as error:
            raise Unsupported("ONNX Runtime cannot run it in parts") from error
        # tf2onnx has made the backbone's input NCHW.
        return [results[0].transpose(0, 2, 3, 1)] if list(tensors) == [self._marks.entry] else results


def _needed_for(results: Sequence[ir.Value]) -> set[ir.Node]:
    needed, pending = set(), list(results)
    while pending:
        node = pending.pop().producer()
        if node and node not in needed:
            needed.add(node)
            pending += [value for value in node.inputs if value]
    return needed


def _normalised(build: Builder, picture: ir.Value, resizer: Resizer) -> ir.Value:
    def per_channel(values: np.ndarray) -> np.ndarray:
        return values.astype(np.float32).reshape(1, -1, 1, 1)

    if resizer.mixes_colours:
        picture = build.op("Conv", picture, resizer.gain.T[:, :, None, None].astype(np.float32))
    else:
        picture = build.op("Mul", picture, per_channel(np.diag(resizer.gain)))
    if resizer.canvas == resizer.size:
        return build.op("Add", picture, per_channel(resizer.offset))
    picture = build.op("Add", picture, per_channel(resizer.offset - resizer.padding))
    picture = build.op("Pad", picture, [0] * 6 + np.subtract(resizer.canvas, resizer.size).tolist())
    return build.op("Add", picture, per_channel(resizer.padding))
