"""Proves that different images in one batch each give their own batch-1 result."""

from converters.cleanup.runs import together
from converters.cleanup.state import Work
from converters.evaluate.compare import compare
from converters.evaluate.runtime import CannotRun
from converters.findings import Check
from converters.predictor.metrics import relative_error

PROOF = "batch independence"


def prove_batch(work: Work, sizes: tuple[int, ...]) -> Check:
    if not work.runs:
        return Check.not_run(PROOF, work.unchecked)
    first, second = (run.outputs for run in work.runs[-2:])
    for name, array in first.items():
        if array.shape[:1] != (1,) or array.shape != second[name].shape:
            return Check(
                name=PROOF, status="failed", detail=f"output '{name}' has no batch axis, or no fixed size"
            )
    trials = [together(work.runs, work.interface, size) for size in sizes]
    try:
        session = work.session()
        check = compare(PROOF, ((run.outputs, session.run(run.feeds)) for run in trials), work.tolerance)
    except CannotRun as error:
        return Check(name=PROOF, status="failed", detail=error.cause)
    if check.status != "passed":
        return check
    steady = [name for name in first if not relative_error(first[name], second[name]) > 2 * work.tolerance]
    blind = f"different inputs gave the same {', '.join(steady)}, where a mix-up would not show"
    if len(steady) == len(first):
        return Check.not_run(PROOF, blind)
    figures = check.figures | {"largest_batch": max(sizes)}
    return check.model_copy(update={"figures": figures, "detail": blind if steady else ""})
