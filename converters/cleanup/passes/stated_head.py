"""This pass ends the graph at the head that the model's card names, if that head is to be decoded."""

from converters.cleanup.state import State
from converters.findings import Repair
from converters.graph.cutting import set_outputs
from converters.graph.names import name_of, tensors_of
from converters.heads.columns import TASKS


def cut_at_stated_head(state: State) -> None:
    card, settings = state.interface.card, state.settings
    if not (card and card.outputs and card.detection):
        return
    detection = settings.detection or (card.detection if settings.task in TASKS else None)
    if not detection or detection.head != card.detection.head:
        return
    tensors = tensors_of(state.model)
    set_outputs(state.model, [tensors[name] for name in card.outputs])
    kept = {name_of(value) for node in state.graph for value in node.outputs}
    state.refresh(layers={layer: name for layer, name in state.interface.layers.items() if name in kept})
    detail = f"dropped the model's own NMS after '{card.outputs[0]}', since `detection` appends one"
    state.findings.repairs.append(Repair(name="own NMS", detail=detail))
