"""This module chooses how a graph gets its batch, and runs the passes that must know its shapes."""

from collections.abc import Sequence
from contextlib import suppress

import onnx_ir as ir

from converters.cleanup.batch import mixing
from converters.cleanup.batch.leading import free_leading_axis
from converters.cleanup.batch.lift import lift_batch
from converters.cleanup.batch.nms_advice import nms_advice
from converters.cleanup.batch.outputs import batch_to_front
from converters.cleanup.batch.proof import prove_batch
from converters.cleanup.state import Pass, State
from converters.errors import EngineryError, Unsupported
from converters.evaluate.runtime import CannotRun
from converters.graph.interface import BATCH
from converters.graph.names import tensors_of
from converters.graph.shapes import fixed_sizes, forget_shapes, infer_shapes
from converters.graph.structure import ragged
from converters.heads.nms.suppression import is_nms_loop
from converters.settings.shapes import Span

_ONE_IMAGE = "The export declares a dynamic batch, but {}. Cleanup went by its batch-1 result."
_OWN_ROWS = (
    "The export declares a dynamic batch, but selects rows by their values. Cleanup went by its batch-1 "
    "result, so each image has its own rows, and a column that numbers the images holds 0."
)


def settling_batch(*passes: Pass) -> Pass:
    """A pass that settles the batch and runs these, once for each way of getting a batch that it tries."""
    return lambda state: state.adopt(_settled(state, passes))


def _settled(state: State, passes: Sequence[Pass]) -> State:
    """The repaired graph with a dynamic batch; or with the fixed one that was asked for, if need be."""
    advice = nms_advice(state)  # while the tensors have the names that the user knows
    if any(BATCH in spec.shape for spec in state.interface.inputs):
        pinned = _pinned(state)
        if ragged(state.graph) and (single := pinned.fork().run(passes)).selection_runs is not None:
            # Its rows may be those of all images in one list, and generated inputs may select none.
            with suppress(Unsupported):
                single = _from_fixed(single)
                single.warn(_OWN_ROWS)
                return single
        try:
            return _without_subgraphs(_confirmed(state).run(passes), pinned, passes)
        except mixing.MixesByDesign as reason:
            return _left_fixed(pinned.run(passes), str(reason), advice)
        except Unsupported as reason:
            state = pinned
            state.warn(_ONE_IMAGE.format(reason))
    state.run(passes)
    try:
        return _from_fixed(state)
    except Unsupported as reason:
        return _left_fixed(state, str(reason), advice)


def _confirmed(state: State) -> State:
    """A graph that declares a dynamic batch, once it has shown that it keeps images apart."""
    if not state.runs:
        # This is all that can be told of a graph that cannot run.
        for value in infer_shapes(state.model).graph.outputs:
            if value.shape is not None and fixed_sizes(value)[:1] != [None]:
                raise Unsupported(f"output '{value.name}' has no batch on axis 0")
    elif prove_batch(state, 2).status == "failed":
        try:
            state.apply("batch", batch_to_front)
            failed = prove_batch(state, 2).status == "failed"
        except CannotRun:
            failed = True
        if failed:
            raise mixing.find_fault(state, "the outputs do not keep the images of a batch apart")
    if state.runs and (node := mixing.across_images(state)):
        raise Unsupported(f"{state.cite(node)} mixes the images of a batch")
    state.batchable = True
    return state


def _without_subgraphs(state: State, pinned: State, passes: Sequence[Pass]) -> State:
    """A loop over the batch, such as TensorFlow's map_fn, or an If on its size, is gone for one image."""
    if _has_subgraphs(state) and not _has_subgraphs(pinned := pinned.fork().run(passes)):
        with suppress(Unsupported):
            return _from_fixed(pinned)
    from_values = state.image_values()
    if node := next((node for node in state.graph if mixing.decides(node, from_values)), None):
        raise mixing.MixesByDesign(f"{state.cite(node)} {mixing.DECIDES}")
    return state


def _has_subgraphs(state: State) -> bool:
    return any(node.op_type in ("Loop", "If") and not is_nms_loop(node) for node in state.graph)


def _pinned(state: State) -> State:
    pinned = state.fork()
    forget_shapes(pinned.model)
    for value in tensors_of(pinned.model).values():
        if value.shape is not None and BATCH in value.shape.dims:
            value.shape = ir.Shape([1 if dim == BATCH else dim for dim in value.shape])
    pinned.refresh()
    return pinned


def _from_fixed(state: State) -> State:
    size = state.fixed_batch
    if size is None:
        raise Unsupported("no input has a batch axis")
    if not state.runs and (size > 1 or state.has_other_axes or state.interface.batch.max == 1):
        raise Unsupported(f"that cannot be proved, as {state.unchecked}")
    methods = (_lifted, _freed) if size == 1 and not state.has_other_axes else (_freed,)
    reasons = []
    for method in methods if state.runs else methods[:1]:
        try:
            return method(state.fork())
        except Unsupported as reason:
            reasons.append(reason)
    raise reasons[0]


def _lifted(state: State) -> State:
    try:
        state.apply("batch", lift_batch)
    except EngineryError as error:
        raise mixing.find_fault(state, error.cause) from error
    return state


def _freed(state: State) -> State:
    """The freed graph is checked at the old batch; from then on it stands for the original."""
    size = state.fixed_batch
    try:
        state.apply("batch", free_leading_axis)
    except EngineryError as error:
        node = mixing.failing_node(state, error.cause)
        raise Unsupported(f"{node} has the batch on another axis than 0") from error
    state.record()
    if not state.runs:
        raise Unsupported(f"{mixing.failing_node(state, state.unchecked)} is written for a batch of {size}")
    state = _confirmed(state)
    if (proof := prove_batch(state, 2)).status != "passed":
        raise Unsupported(f"that cannot be proved, as {proof.detail}")
    return state


def _left_fixed(state: State, reason: str, advice: str) -> State:
    advice = advice if state.selection_runs is None else ""
    size, wanted = state.fixed_batch or 1, state.interface.batch
    reason += f": {state.unpadded}" if state.unpadded else ""
    if wanted != Span(min=size, opt=size, max=size):
        asked = f"{wanted.min}..{wanted.max}" if wanted.min < wanted.max else wanted.max
        raise EngineryError(
            f"The model cannot take a batch of {asked}: {reason}.",
            advice
            or f"Set `batch: {size}`, name tensors from before that node in `outputs`, or export the model "
            "again, at batch 1 and with each image computed on its own.",
            findings=state.findings,
        )
    state.warn(f"The batch stays fixed at {size}: {reason}. {advice}".rstrip())
    return state
