"""Chooses how a graph gets its batch, and runs the repairs that depend on knowing its shapes."""

from collections.abc import Callable
from contextlib import suppress

import onnx_ir as ir

from converters.cleanup.batch.latent import DECIDES, across_images, decides, image_values
from converters.cleanup.batch.leading import free_leading_axis
from converters.cleanup.batch.lift import lift_batch
from converters.cleanup.batch.mixing import failing_node, find_fault
from converters.cleanup.batch.outputs import batch_to_front
from converters.cleanup.batch.proof import prove_batch
from converters.cleanup.passes.own_nms import nms_advice
from converters.cleanup.state import Work
from converters.errors import EngineryError, Unsupported
from converters.evaluate.runtime import CannotRun
from converters.graph.interface import BATCH
from converters.graph.shapes import forget_shapes, infer_shapes
from converters.graph.structure import ragged
from converters.heads.nms.suppression import is_nms_loop
from converters.settings.shapes import Span

Repairs = Callable[[Work], Work]

_OWN_ROWS = (
    "The export declares a dynamic batch, but selects rows by their values. Cleanup went by its batch-1 "
    "result, so each image has its own rows, and a column that numbers the images holds 0."
)


def make_batchable(work: Work, repair: Repairs) -> Work:
    """The repaired graph with a dynamic batch; or with the fixed one that was asked for, if need be."""
    advice = nms_advice(work)  # while the tensors have the names that the user knows
    if any(BATCH in spec.shape for spec in work.interface.inputs):
        pinned = _pinned(work)
        if ragged(work.model.graph) and (single := repair(pinned.fork())).scenes is not None:
            # Its rows may be those of all images in one list, and generated inputs may select none.
            with suppress(Unsupported):
                single = _from_fixed(single)
                single.findings.warnings.append(_OWN_ROWS)
                return single
        try:
            return _without_subgraphs(repair(_confirmed(work)), pinned, repair)
        except _Mixes as reason:
            return _left_fixed(repair(pinned), str(reason), advice)
        except Unsupported as reason:
            work = pinned
            work.findings.warnings.append(
                f"The export declares a dynamic batch, but {reason}. Cleanup went by its batch-1 result."
            )
    work = repair(work)
    try:
        return _from_fixed(work)
    except Unsupported as reason:
        return _left_fixed(work, str(reason), advice)


class _Mixes(Unsupported):
    """The graph's own meaning at a larger batch is to mix images, which is not ours to change."""


def _confirmed(work: Work) -> Work:
    """A graph that declares a dynamic batch, once it has shown that it keeps images apart."""
    if not work.runs:
        _refuse_static_outputs(work)
    elif prove_batch(work, (2,)).status == "failed":
        try:
            work.apply("batch", batch_to_front)
            failed = prove_batch(work, (2,)).status == "failed"
        except CannotRun:
            failed = True
        if failed:
            fault = find_fault(work)
            kind = _Mixes if fault and fault.by_design else Unsupported
            raise kind(fault.reason if fault else "the outputs do not keep the images of a batch apart")
    if work.runs and (node := across_images(work)):
        raise Unsupported(f"{work.cite(node)} mixes the images of a batch")
    work.batchable = True
    return work


def _refuse_static_outputs(work: Work) -> None:
    """All that can be told of a graph that cannot run."""
    infer_shapes(work.model)
    for value in work.model.graph.outputs:
        if value.shape is not None and (value.shape.rank() == 0 or isinstance(value.shape[0], int)):
            raise Unsupported(f"output '{value.name}' has no batch on axis 0")


def _without_subgraphs(work: Work, pinned: Work, repair: Repairs) -> Work:
    """A loop over the batch, such as TensorFlow's map_fn, or an If on its size, is gone for one image."""
    if _has_subgraphs(work) and not _has_subgraphs(pinned := repair(pinned)):
        with suppress(Unsupported):
            return _from_fixed(pinned)
    from_values = image_values(work)
    if node := next((node for node in work.model.graph if decides(node, from_values)), None):
        raise _Mixes(f"{work.cite(node)} {DECIDES}")
    return work


def _has_subgraphs(work: Work) -> bool:
    return any(node.op_type in ("Loop", "If") and not is_nms_loop(node) for node in work.model.graph)


def _pinned(work: Work) -> Work:
    pinned = work.fork()
    graph = pinned.model.graph
    forget_shapes(pinned.model)
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        if value.shape is not None and BATCH in value.shape.dims:
            value.shape = ir.Shape([1 if dim == BATCH else dim for dim in value.shape])
    pinned.refresh()
    return pinned


def _from_fixed(work: Work) -> Work:
    size = work.fixed_batch
    if size is None:
        raise Unsupported("no input has a batch axis")
    if not work.runs and (size > 1 or work.has_other_axes or work.interface.batch.max == 1):
        raise Unsupported(f"that cannot be proved, as {work.unchecked}")
    routes = (_lifted, _freed) if size == 1 and not work.has_other_axes else (_freed,)
    reasons = []
    for route in routes if work.runs else routes[:1]:
        try:
            return route(work.fork())
        except Unsupported as reason:
            reasons.append(reason)
    raise reasons[0]


def _lifted(work: Work) -> Work:
    try:
        work.apply("batch", lift_batch)
    except EngineryError as error:
        fault = find_fault(work)
        raise Unsupported(fault.reason if fault else error.cause) from error
    return work


def _freed(work: Work) -> Work:
    """The freed graph is checked at the old batch; from then on it stands for the original."""
    size = work.fixed_batch
    try:
        work.apply("batch", free_leading_axis)
    except EngineryError as error:
        raise Unsupported(
            f"{failing_node(work, error.cause)} has the batch on another axis than 0"
        ) from error
    work.record()
    if not work.runs:
        raise Unsupported(f"{failing_node(work, work.unchecked)} is written for a batch of {size}")
    work = _confirmed(work)
    if (proof := prove_batch(work, (2,))).status != "passed":
        raise Unsupported(f"that cannot be proved, as {proof.detail}")
    return work


def _left_fixed(work: Work, reason: str, advice: str) -> Work:
    advice = advice if work.scenes is None else ""
    size, wanted = work.fixed_batch or 1, work.interface.batch
    reason += f": {work.unpadded}" if work.unpadded else ""
    if wanted != Span(min=size, opt=size, max=size):
        asked = f"{wanted.min}..{wanted.max}" if wanted.min < wanted.max else wanted.max
        raise EngineryError(
            f"The model cannot take a batch of {asked}: {reason}.",
            advice
            or f"Set `batch: {size}`, name tensors from before that node in `outputs`, or export the model "
            "again, at batch 1 and with each image computed on its own.",
            findings=work.findings,
        )
    work.findings.warnings.append(f"The batch stays fixed at {size}: {reason}. {advice}".rstrip())
    return work
