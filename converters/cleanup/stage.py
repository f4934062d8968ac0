"""The cleanup stage simplifies a graph, frees its batch and tidies its ends, and keeps what it computes."""

from pathlib import Path

from converters.cleanup.batch.proof import require_independent_images
from converters.cleanup.batch.strategies import settling_batch
from converters.cleanup.padding.proof import prove_body, prove_padded_batch, remember_export
from converters.cleanup.padding.repair import pad_selections, remember_unpadded
from converters.cleanup.passes.branches import resolve_branches
from converters.cleanup.passes.dead_ends import drop_dead_outputs, drop_unread_inputs
from converters.cleanup.passes.element_types import narrow_float64, widen_uint8
from converters.cleanup.passes.finished_rows import gather_rows
from converters.cleanup.passes.finite import check_results, check_weights
from converters.cleanup.passes.head import append_head
from converters.cleanup.passes.loops import unroll_loops
from converters.cleanup.passes.nms_plugins import define_nms_plugins, describe_plugin_rows
from converters.cleanup.passes.old_opset import raise_opset
from converters.cleanup.passes.output_shapes import count_as_column, declare_shapes, settle_reshapes
from converters.cleanup.passes.pending_nms import attach_nms, detach_nms
from converters.cleanup.passes.plugins import declare_plugins
from converters.cleanup.passes.preprocess import (
    defer_uint8,
    fold_preprocess,
    settle_preprocess,
    with_stated_preprocess,
)
from converters.cleanup.passes.sequences import dissolve_sequences
from converters.cleanup.passes.simplify import simplify
from converters.cleanup.passes.stated_head import cut_at_stated_head
from converters.cleanup.passes.task import append_task, refuse_other_task, remember_raw_outputs, settle_task
from converters.cleanup.passes.tidy import inline_functions, tidy
from converters.cleanup.runs import batch_axes
from converters.cleanup.state import Pass, State, rewrite, until_stable
from converters.cleanup.widening.dequantize import dequantize
from converters.cleanup.widening.float16 import widen_float16
from converters.findings import Findings
from converters.graph.files import load_graph, refreshed, save_graph
from converters.graph.interface import Interface
from converters.progress import report
from converters.settings.cleanup import CleanSettings

CLEAN = "clean.onnx"

PASSES: tuple[Pass, ...] = (
    refuse_other_task,
    cut_at_stated_head,
    defer_uint8,
    settle_preprocess,
    detach_nms,
    tidy,
    declare_plugins,
    define_nms_plugins,
    State.record,  # every rewrite from here on must reproduce these results
    remember_export,
    rewrite("functions", inline_functions),
    rewrite("dead outputs", drop_dead_outputs),
    rewrite("float64", narrow_float64),
    rewrite("opset", raise_opset),
    rewrite("float16", widen_float16),
    rewrite("dequantize", dequantize),
    check_weights,
    check_results,
    # These need known shapes. They run once the batch is proved dynamic, or else before it is made so.
    settling_batch(
        remember_unpadded,
        until_stable(
            rewrite("if", resolve_branches),
            rewrite("loops", unroll_loops),
            rewrite("sequences", dissolve_sequences),
        ),
        simplify,
        rewrite("uint8", widen_uint8),
        pad_selections,
    ),
    check_weights,  # folding shows more, as the root of a negative variance
    describe_plugin_rows,
    prove_padded_batch,
    rewrite("reshapes", settle_reshapes),
    rewrite("unread inputs", drop_unread_inputs),
    rewrite("preprocess.fold", fold_preprocess),
    prove_body,
    declare_shapes,
    rewrite("num_detections", count_as_column),
    remember_raw_outputs,
    append_task,
    gather_rows,
    append_head,
    require_independent_images,
    attach_nms,
    settle_task,
)


def clean_model(exported: Path, settings: CleanSettings, out: Path, for_nvinfer: bool = False) -> Findings:
    """Writes clean.onnx and clean.json into `out`. `for_nvinfer` adapts the model's own preprocessing."""
    interface = Interface.beside(exported)
    settings = with_stated_preprocess(settings, interface, for_nvinfer)
    state = State(load_graph(exported), interface, settings, batch_axes(interface))
    report("running the exported graph")
    state.run(PASSES)
    report("writing the graph")
    save_graph(state.model, out / CLEAN)
    refreshed(state.interface, state.model).write_beside(out / CLEAN)
    state.findings.facts |= {"dynamic_batch": state.batchable, "nodes": len(state.graph)}
    return state.findings
