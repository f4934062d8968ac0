"""These passes remove outputs that say nothing about the input, and inputs that nothing reads.

DeepStream takes axis 0 of every output for the batch, and aborts on one that is empty.
"""

from converters.cleanup.state import Change, State
from converters.errors import EngineryError
from converters.graph.cutting import remove_unused_inputs
from converters.graph.structure import input_dependent, is_used, ragged


def drop_dead_outputs(state: State) -> Change | None:
    graph = state.graph
    alive, varying = input_dependent(graph), ragged(graph)
    dead = {}
    for value in graph.outputs if state.settings.outputs is None else ():
        name = value.name or ""
        if value not in alive:
            dead[name] = "no input's values affect it"
        elif value not in varying and state.runs and not any(run.outputs[name].size for run in state.runs):
            dead[name] = "it is empty"
    kept = [value for value in dict.fromkeys(graph.outputs) if value.name not in dead]
    if len(kept) == len(graph.outputs):
        return None
    if not kept:
        raise EngineryError(
            f"No output of the model depends on its inputs: {', '.join(dead)}.",
            "The exporter recorded them as constants. Look for NumPy calls or `.item()` in the model's code.",
        )
    graph.outputs[:] = kept
    for name, reason in dead.items():
        state.warn(f"Output '{name}' was dropped, as {reason}. List it in `outputs` to keep it.")
    return Change(
        f"dropped the outputs {', '.join(dead)}" if dead else "dropped an output that was listed twice",
        outputs=lambda arrays: {name: array for name, array in arrays.items() if name not in dead},
    )


def drop_unread_inputs(state: State) -> Change | None:
    graph = state.graph
    unread = [value.name or "" for value in graph.inputs if not is_used(value)]
    if not unread or len(unread) == len(graph.inputs):
        return None
    remove_unused_inputs(graph)
    state.findings.warnings += [f"Input '{name}' was dropped, as nothing reads it." for name in unread]
    return Change(
        f"dropped the inputs {', '.join(unread)}",
        feeds=lambda arrays: {name: array for name, array in arrays.items() if name not in unread},
    )
