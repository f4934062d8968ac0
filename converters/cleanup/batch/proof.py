"""This module proves that different images in one batch each give their own batch-1 result."""

from converters.cleanup.runs import together
from converters.cleanup.state import State
from converters.findings import Check
from converters.predictor.metrics import relative_error
from converters.progress import report

PROOF = "batch independence"


def require_independent_images(state: State) -> None:
    if not state.runs:
        state.warn(
            f"Nothing that cleanup did could be checked: {state.unchecked}. If a plugin is the cause, give "
            "it a `twin` under `plugin_ops`."
        )
    if not state.batchable:
        state.findings.checks.append(Check.not_run(PROOF, "the batch is fixed"))
        return
    report("proving the batch")
    batch = state.interface.batch
    state.findings.require(
        prove_batch(state, *sorted({batch.min, max(batch.max, 2)})),
        "The graph keeps two images apart, but not this many. Lower `batch`.",
    )


def prove_batch(state: State, *sizes: int) -> Check:
    if not state.runs:
        return Check.not_run(PROOF, state.unchecked)
    first, second = (run.outputs for run in state.runs[-2:])
    for name, array in first.items():
        if array.shape[:1] != (1,) or array.shape != second[name].shape:
            detail = f"output '{name}' has no batch axis, or no fixed size"
            return Check(name=PROOF, status="failed", detail=detail)
    check, _ = state.reproduce(PROOF, [together(state.runs, state.interface, size) for size in sizes])
    if check.status != "passed":
        return check
    steady = [name for name in first if not relative_error(first[name], second[name]) > 2 * state.tolerance]
    blind = f"different inputs gave the same {', '.join(steady)}, where a mix-up would not show"
    if len(steady) == len(first):
        return Check.not_run(PROOF, blind)
    figures = check.figures | {"largest_batch": max(sizes)}
    return check.model_copy(update={"figures": figures, "detail": blind if steady else ""})
