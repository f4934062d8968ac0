"""These passes let a graph that holds one of TensorRT's NMS plugins run here, and be checked."""

import math

import numpy as np
import onnx_ir as ir

from converters.cleanup.padding.proof import cut_points
from converters.cleanup.padding.tail import ENOUGH_SAMPLES, cut_at, noisy
from converters.cleanup.runs import Run, sample_feeds
from converters.cleanup.state import State
from converters.errors import Unsupported
from converters.evaluate.runtime import CannotRun, Session
from converters.graph.cutting import with_outputs
from converters.graph.editing import Builder, required
from converters.graph.interface import BATCH, Padding, Rows
from converters.graph.names import name_of, results_of
from converters.graph.shapes import fixed_sizes
from converters.graph.structure import downstream
from converters.heads.nms import exported_plugins as plugins
from converters.heads.nms.node import LOWEST_OPSET
from converters.settings.cleanup import PluginOp

_FUNCTIONS_SINCE_IR = 8


def define_nms_plugins(state: State) -> None:
    """Gives each such node a function of plain operators, unless the config declares the operator itself."""
    declared = state.settings.plugin_ops
    nodes = [
        node for node in state.graph if node.op_type in plugins.OP_TYPES and node.op_type not in declared
    ]
    for number, node in enumerate(nodes):
        try:
            _define(state, node, f"{plugins.DOMAIN}.{number}")
        except (Unsupported, CannotRun) as reason:
            why = reason if isinstance(reason, Unsupported) else "reads tensors that cannot be computed here"
            state.warn(f"{state.cite(node)} {why}, so only a target that has this plugin can run it.")
    defined = {node.op_type: PluginOp() for node in plugins.exported_plugins(state.graph)}
    state.settings = state.settings.model_copy(update={"plugin_ops": declared | defined})


def describe_plugin_rows(state: State) -> None:
    """Records the plugins' results as padded rows. Later checks then do not take empty ones for agreement."""
    graph, nodes = state.graph, plugins.exported_plugins(state.graph)
    if not nodes or not state.runs or not state.exported or state.interface.padding:
        return
    behind = downstream(graph, results_of(nodes))
    outputs = [name_of(value) for value in graph.outputs if value in behind]
    count, boxes, *_ = nodes[-1].outputs
    kept, shapes = fixed_sizes(boxes)[1], {name: state.runs[-1].outputs[name].shape for name in outputs}
    counts = [name_of(each) for each in downstream(graph, [count]) if each.is_graph_output()]
    counts = [name for name in counts if math.prod(shapes[name][1:]) == 1]
    lists = {
        name: (1, shape[1], math.prod(shape[2:])) for name, shape in shapes.items() if shape[1:2] == (kept,)
    }
    lists = {name: shape for name, shape in lists.items() if name not in counts}
    rows = (Rows(outputs=lists, count=counts[0] if len(counts) == 1 else None),) if lists else ()
    seen = state.observe(cut_points(state, state.exported.model, outputs))
    state.refresh(padding=Padding(seam=tuple(seen[0]), outputs=tuple(outputs), rows=rows))
    tail, found = cut_at(state.model, seen[0], [*outputs, name_of(count)]), []
    for feeds in noisy([run.feeds for run in state.runs], seen):
        results = tail(feeds)
        if results[name_of(count)].any() and all(np.isfinite(each).all() for each in results.values()):
            found.append(Run(feeds, {name: results[name] for name in outputs}))
        if len(found) == ENOUGH_SAMPLES:
            break
    state.selection_runs = found if (state.fixed_batch or 1) == 1 else None


def _define(state: State, node: ir.Node, domain: str) -> None:
    model = state.model
    if model.opset_imports[""] < LOWEST_OPSET:
        raise Unsupported(f"is in a graph of an opset below {LOWEST_OPSET}")
    names = [name_of(required(node, index)) for index in range(min(2, len(node.inputs)))]
    session = Session(with_outputs(model, names), optimize=False)
    seen = [session.run(feeds) for feeds in sample_feeds(state.interface, state.batch_axes)[:2]]
    shapes = {tuple(arrays[name].shape[1:] for name in names) for arrays in seen}
    if len(shapes) > 1:
        raise Unsupported("reads a number of boxes that varies with the input's size")
    dtype = ir.DataType.from_numpy(seen[0][names[0]].dtype)
    results = plugins.results_of_plugin(node, dtype)
    inputs = [ir.Value(name=f"input_{index}") for index in range(len(node.inputs))]
    body = ir.Graph(inputs, [], nodes=[], opset_imports={"": model.opset_imports[""]})
    boxes, scores = shapes.pop()
    body.outputs.extend(plugins.append_twin(Builder(body, "nms"), node, inputs, boxes, scores, dtype))
    for value in results_of(body):
        value.type = value.shape = None  # the batch is the caller's affair
    attributes = [ir.Attr(name, attribute.type, None) for name, attribute in node.attributes.items()]
    function = ir.Function(domain, node.op_type, graph=body, attributes=attributes)
    model.functions[function.identifier()] = function
    node.domain, model.opset_imports[domain] = domain, 1
    model.ir_version = max(model.ir_version, _FUNCTIONS_SINCE_IR)
    for value, (own, shape) in zip(node.outputs, results, strict=True):
        value.type, value.shape = ir.TensorType(own), ir.Shape([state.fixed_batch or BATCH, *shape])
