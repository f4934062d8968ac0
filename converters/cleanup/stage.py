"""The cleanup stage: the same function, simplified, batchable, and with tidy inputs and outputs."""

from pathlib import Path

from converters.cleanup.batch.proof import PROOF, prove_batch
from converters.cleanup.batch.reshapes import settle_reshapes
from converters.cleanup.batch.strategies import make_batchable
from converters.cleanup.padding.proof import prove_body, prove_padded_batch
from converters.cleanup.padding.repair import padded
from converters.cleanup.passes.branches import resolve_branches
from converters.cleanup.passes.dead_ends import drop_dead_outputs, drop_unread_inputs
from converters.cleanup.passes.finite import refuse_broken_results, refuse_broken_weights
from converters.cleanup.passes.float64 import narrow_float64
from converters.cleanup.passes.functions import inline_functions
from converters.cleanup.passes.head import append_head
from converters.cleanup.passes.loops import unroll_loops
from converters.cleanup.passes.old_opset import raise_opset
from converters.cleanup.passes.output_shapes import count_as_column, declare_shapes
from converters.cleanup.passes.pending_nms import PendingNms, attach_nms, detach_nms
from converters.cleanup.passes.plugins import declare_plugins
from converters.cleanup.passes.preprocess import defer_uint8, fold_preprocess, settle_preprocess
from converters.cleanup.passes.sequences import dissolve_sequences
from converters.cleanup.passes.simplify import simplified
from converters.cleanup.passes.tidy import tidy
from converters.cleanup.passes.uint8 import widen_uint8
from converters.cleanup.runs import batch_axes
from converters.cleanup.state import Pass, Work
from converters.errors import EngineryError
from converters.findings import Check, Findings
from converters.graph.files import describe, load_graph, save_graph
from converters.graph.interface import Interface
from converters.graph.lineage import Lineage
from converters.graph.structure import selects
from converters.progress import report
from converters.settings.cleanup import CleanSettings

CLEAN = "clean.onnx"
_OUR_FAULT = (
    "Name the tensors from before the selection in `outputs`, and report the model to Enginery's maintainers."
)

FIRST: dict[str, Pass] = {
    "functions": inline_functions,
    "dead outputs": drop_dead_outputs,
    "float64": narrow_float64,
    "opset": raise_opset,
}
"""Before anything is known of the batch."""

CONTROL_FLOW: dict[str, Pass] = {
    "if": resolve_branches,
    "loops": unroll_loops,
    "sequences": dissolve_sequences,
}
"""Before onnxsim, and again while one of them uncovers work for another."""

LAST: dict[str, Pass] = {
    "reshapes": settle_reshapes,
    "unread inputs": drop_unread_inputs,
    "preprocess.fold": fold_preprocess,
}
"""On the graph with its final batch."""


def clean_model(exported: Path, settings: CleanSettings, out: Path) -> Findings:
    """Writes clean.onnx and clean.json into `out`."""
    work, nms = _open(exported, settings)
    opened = work.fork() if selects(work.model.graph) else None
    for name, rewrite in FIRST.items():
        work.apply(name, rewrite)
    refuse_broken_weights(work.model)
    refuse_broken_results(work)
    work = make_batchable(work, _repaired)
    refuse_broken_weights(work.model)  # folding shows more, as the root of a negative variance
    if work.scenes is not None and work.batchable:
        work.findings.require(
            prove_padded_batch(work, sorted({1, max(work.interface.batch.max, 2)})), _OUR_FAULT
        )
    for name, rewrite in LAST.items():
        work.apply(name, rewrite)
    if opened and (layers := _layers_at_the_seam(work)):
        work.findings.require(prove_body(work, opened, layers), _OUR_FAULT)
    declare_shapes(work)
    work.apply("num_detections", count_as_column)
    if settings.detection:
        nms = append_head(work, settings.detection)
        declare_shapes(work)
    _prove(work)
    if nms:
        attach_nms(work, nms)

    report("writing the graph")
    save_graph(work.model, out / CLEAN)
    work.refresh(outputs=tuple(map(describe, work.model.graph.outputs)))
    work.interface.write_beside(out / CLEAN)
    work.findings.facts |= {"dynamic_batch": work.batchable, "nodes": len(work.model.graph)}
    return work.findings


def _open(exported: Path, settings: CleanSettings) -> tuple[Work, PendingNms | None]:
    model = load_graph(exported)
    interface, uint8_pixels = defer_uint8(model, Interface.beside(exported), settings.preprocess)
    interface = settle_preprocess(interface, settings.preprocess)
    if settings.detection and interface.detects:
        raise EngineryError("The model already ends in NMS.", "Remove `detection` from its config.")
    work = Work(model, interface, settings, batch_axes(interface), uint8_pixels=uint8_pixels)
    nms = detach_nms(work.model)
    if nms:
        # Priors that are the same for every image are no dead output here.
        work.settings = settings.model_copy(update={"outputs": nms.outputs})
        work.refresh(outputs=tuple(map(describe, work.model.graph.outputs)))
    lineage = Lineage(work.model)
    tidy(work.model)
    work.refresh(layers=lineage.carry(interface.layers, work.model))
    declare_plugins(work.model, settings.plugin_ops, work.fixed_batch)
    report("running the exported graph")
    work.record()
    return work, nms


def _repaired(work: Work) -> Work:
    """The repairs that work from known shapes, so the batch must be settled: fixed, or proved dynamic."""
    source = work.model.clone() if selects(work.model.graph) else work.model
    while [name for name, rewrite in CONTROL_FLOW.items() if work.apply(name, rewrite)]:
        pass
    work = simplified(work)
    work.apply("uint8", widen_uint8)
    return padded(work, source)


def _layers_at_the_seam(work: Work) -> list[str]:
    inputs, padding = {spec.name for spec in work.interface.inputs}, work.interface.padding
    return [name for name in padding.seam if name not in inputs] if padding else []


def _prove(work: Work) -> None:
    if not work.runs:
        work.findings.warnings.append(
            f"Nothing that cleanup did could be checked: {work.unchecked}. If a plugin is the cause, give it "
            "a `twin` under `plugin_ops`."
        )
    if not work.batchable:
        work.findings.checks.append(Check.not_run(PROOF, "the batch is fixed"))
        return
    report("proving the batch")
    batch = work.interface.batch
    work.findings.require(
        prove_batch(work, tuple(sorted({batch.min, max(batch.max, 2)}))),
        "The graph keeps two images apart, but not this many. Lower `batch`.",
    )
