"""The builder's retry shares these rules for reading TensorRT's log with `enginery explain`."""

import re
from typing import List, Match, NamedTuple, Optional

MIB = 1 << 20

# How the builder's lines begin when it turns to something new. Kits on users' boards print these very words.
WAITING = "Waiting for another build on this device"
TRYING = "Building with a workspace of "
TIMING = "Timing the kernels"
CHECKING = "Checking the engine"

NO_DRIVER = "CUDA driver version is insufficient|CUDA initialization failure|no CUDA-capable device"
DEVICE_FULL = (
    r"Cuda (?:Runtime|Error|failure)[^\n]*out of memory|CUDA_ERROR_OUT_OF_MEMORY|std::bad_alloc"
    r"|NvMapMemAlloc\w*[^\n]*error 12"
)
REQUEST = re.compile(r"requested size of (\d+)|mem budget of \d+\. Need (\d+)")

_TRY = re.compile(TRYING + r"([\d.e+-]+) MiB")
_TOO_SMALL = re.compile(
    r"insufficient workspace|within workspace limit|increasing the workspace"
    r"|implementation[^\n]*workspace|(?:\[E\]|Error Code)[^\n]*mem budget",
    re.I,
)
_OVER_BUDGET = re.compile(r"OutOfMemory \(Requested size was")
_ERROR = re.compile(r"\[[EF]\]|\bERROR\b|Error Code|[Kk]illed\b|out of memory")
_BUILT = re.compile(rf"&&&& PASSED|Engine built in|serialize cuda engine to file:.*successfully|{CHECKING}")
_PARSER_REFUSED = re.compile(r"While parsing node number|In node -?\d+ ")


class Shortfall(NamedTuple):
    """A shortfall is the sign that a build failed for want of workspace."""

    sign: Match[str]
    request: Optional[int]
    """The bytes that TensorRT asked for, if it said."""


def relevant(lines: List[str]) -> List[str]:
    """The lines of a log, with those blanked that are no cause of its failure.

    Such are the tries before the last. So is the missing driver that TensorRT-RTX, which builds without
    one, reports along with any other error.
    """
    start = max((index for index, line in enumerate(lines) if _TRY.search(line)), default=0)
    kept = [""] * start + lines[start:]
    has_cause = any(map(_PARSER_REFUSED.search, kept))
    for index, line in enumerate(kept):
        if re.search(NO_DRIVER, line, re.I):
            if not has_cause:
                break
            kept[index] = ""
        has_cause = has_cause or "Error Code" in line
    return kept


def first_cause(errors: List[str]) -> Optional[str]:
    """The first of TensorRT's error messages, without its lines that are no cause."""
    lines = iter(relevant([line for error in errors for line in error.split("\n")]))
    kept = ("\n".join(filter(None, [next(lines) for _ in error.split("\n")])) for error in errors)
    return next(filter(None, kept), None)


def was_built(log: str) -> bool:
    return bool(_BUILT.search(log))


def is_device_full(log: str) -> bool:
    return bool(re.search(DEVICE_FULL, log, re.I))


def shortfall(log: str, size: Optional[int] = None, rtx: bool = False) -> Optional[Shortfall]:
    """None unless the workspace was too small. Its `size` and `rtx` are for a log that doesn't tell them."""
    if size is None:
        tried = _TRY.search(log)
        size = int(float(tried.group(1)) * MIB) if tried else 0
    # Tactics of earlier layers were skipped too, but those layers had others. The last one is the culprit.
    unmet = [each for each in REQUEST.finditer(log) if each.group(2) or int(each.group(1)) > size]
    last = unmet[-1] if unmet else None
    sign = _TOO_SMALL.search(log)
    if not sign and not is_device_full(log) and not was_built(log):
        # The graph compiler calls its budget, the workspace and a little more, "out of memory".
        over_budget = _OVER_BUDGET.search(log)
        if over_budget and (rtx or (last and last.group(2))):
            sign = last or over_budget
        elif "Could not find any implementation" in log or not _ERROR.search(log):
            sign = last
    return Shortfall(sign, int(last.group(1) or last.group(2)) if last else None) if sign else None
