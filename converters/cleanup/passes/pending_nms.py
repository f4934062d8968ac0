"""These passes take NMS off a graph while it is cleaned, and put it on at the end.

Generated inputs often give no detection at all, whereas every box and score can be compared.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from converters.cleanup.runs import Run
from converters.cleanup.state import State
from converters.errors import EngineryError
from converters.evaluate.compare import compare
from converters.evaluate.runtime import Session
from converters.findings import Check
from converters.graph.cutting import extract
from converters.graph.files import describe
from converters.graph.names import name_of
from converters.heads.nms.greedy import greedy_nms
from converters.heads.nms.node import DOMAIN, OP_TYPE, Nms, append_nms, find_nms, outputs_of
from converters.heads.table import head_of
from converters.predictor.outputs import DETECTION_OUTPUTS
from converters.predictor.runner import Arrays

CHECK = "nms"
_CANDIDATES_TO_CHECK = 200


@dataclass(frozen=True)
class PendingNms:
    nms: Nms
    boxes: str
    scores: str
    outputs: tuple[str, ...] = DETECTION_OUTPUTS
    """The graph's outputs, in order, once NMS is on."""
    further: tuple[str, ...] = ()
    """The tensors that `nms.further` lists."""


def detach_nms(state: State) -> None:
    """Makes the NMS node's inputs outputs of the graph. A node that other nodes read stays where it is."""
    if state.settings.detection and head_of(state.interface.output_names).selects:
        raise EngineryError("The model already ends in NMS.", "Remove `detection` from its config.")
    model = state.model
    found = find_nms(model)
    if found is None or any(value.uses() for value in found.node.outputs):
        return
    graph = model.graph
    names = tuple(value.name or "" for value in graph.outputs)
    if tuple(value.name for value in found.node.outputs) != outputs_of(found.nms):
        return
    kept = [value for value in graph.outputs if value.producer() is not found.node]
    graph.outputs[:] = dict.fromkeys([*kept, *found.inputs])
    graph.remove(found.node, safe=True)
    del model.functions[DOMAIN, OP_TYPE, ""], model.opset_imports[DOMAIN]
    boxes, scores, *further = (value.name or "" for value in found.inputs)
    state.nms = PendingNms(found.nms, boxes, scores, names, tuple(further))
    # Priors that are the same for every image are no dead output here.
    state.settings = state.settings.model_copy(update={"outputs": names})
    state.refresh(outputs=tuple(map(describe, graph.outputs)))


def attach_nms(state: State) -> None:
    """Appends NMS to a graph whose outputs have their shapes, and checks it against greedy NMS."""
    if not (pending := state.nms):
        return
    runs = state.runs_to_check()
    checked, easier = state.fork(), _with_detections(pending, runs) if runs else pending
    _append(checked.model, easier)
    _append(state.model, pending)
    state.findings.require(
        _check(checked, easier, runs),
        "The boxes or scores may hold NaN or infinity. Leave `detection` out and look at the raw outputs.",
    )


def _append(model: ir.Model, pending: PendingNms) -> None:
    values = {value.name: value for value in model.graph.outputs}
    further = (values[name] for name in pending.further)
    results = append_nms(model, values[pending.boxes], values[pending.scores], pending.nms, *further)
    values |= {value.name: value for value in results}
    model.graph.outputs[:] = [values[name] for name in pending.outputs if name in values]


def _with_detections(pending: PendingNms, runs: list[Run]) -> PendingNms:
    """The same NMS, with a threshold low enough that suppression has work to do."""
    scores = runs[0].outputs[pending.scores]
    if pending.nms.background_class is not None:
        scores = np.delete(scores, pending.nms.background_class, axis=2)
    best = np.sort(scores[np.isfinite(scores)])[-_CANDIDATES_TO_CHECK:]
    threshold = min(pending.nms.score_threshold, float(best[0]) * 0.99) if best.size else 0.0
    nms = pending.nms.model_copy(update={"score_threshold": threshold})
    return replace(pending, nms=nms)


def _check(state: State, pending: PendingNms, runs: list[Run]) -> Check:
    if not runs:
        return Check.not_run(CHECK, state.unchecked)
    found = find_nms(state.model)
    assert found is not None
    # The runs already hold what the NMS reads, so the network need not run again.
    given = dict(
        zip(map(name_of, found.inputs), (pending.boxes, pending.scores, *pending.further), strict=True)
    )
    session = Session(extract(state.model, list(given), list(found.node.outputs)), optimize=False)
    feeds = [{name: run.outputs[recorded] for name, recorded in given.items()} for run in runs]
    seen = [arrays | session.run(arrays) for arrays in feeds]

    def expected(arrays: Arrays) -> Arrays:
        boxes, scores, *further = (arrays[value.name or ""] for value in found.inputs)
        return greedy_nms(boxes, scores, pending.nms, dict(zip(found.further, further, strict=True)))

    return compare(CHECK, ((expected(arrays), arrays) for arrays in seen), nms=pending.nms)
