"""This module runs PyTorch's two ONNX exporters, and chooses between them.

Tracing is several times faster, but freezes whatever Python decided on the example, and warns when it does.
So a trace is trusted only if it raised no such warning. Otherwise torch.export, which cannot be fooled that
way, has the last word.
"""

from __future__ import annotations

import inspect
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from converters.errors import EngineryError
from converters.pytorch.branches import conditions_of, lines_that_read_values
from converters.pytorch.calling import Flat
from converters.pytorch.tracing import traceable_functions

_TRACE_OPSET, _DYNAMO_OPSET = 17, 18
_FREEZES_A_VALUE = ("Converting a tensor",)
_FREEZES_A_SIZE = ("Using len", "Iterating over a tensor")
_HAS_DYNAMO = "dynamo" in inspect.signature(torch.onnx.export).parameters


class FixedAxis(EngineryError):
    """The network's code works for only one size of an axis that was to be dynamic."""

    def __init__(self, axis: str) -> None:
        super().__init__(
            f"The network's code fixes the size of the axis '{axis}', as len() or int() of a size does.",
            "Give that axis one size, or compute with x.shape[i] itself.",
        )


@dataclass(frozen=True)
class Job:
    network: Flat
    example: tuple[Any, ...]
    dynamic: list[dict[int, str]]
    """For each input, the names of its dynamic axes."""
    folder: Path
    is_library: bool = False
    """Whether the network is a family's. Those assert their sizes all over, and trace many times faster."""


@dataclass(frozen=True)
class Exported:
    exporter: str
    file: Path
    frozen: tuple[str, ...] = ()
    """The lines at which a trace took a tensor for a Python value."""
    conditions: tuple[dict[str, str], list[str]] | None = None
    """Those on the inputs' sizes under which torch.export made the graph."""


def export_graph(job: Job, exporter: str) -> Exported:
    faults: dict[str, Exception] = {}
    traced = _attempt("trace", job, faults) if exporter != "dynamo" else None
    if traced and (exporter == "trace" or not traced.frozen):
        return traced
    # Where every size is fixed, only a branch on a value could go another way.
    is_static = job.is_library and not any(job.dynamic)
    if traced and is_static and lines_that_read_values(job.network, job.example).isdisjoint(traced.frozen):
        return Exported("trace", traced.file)
    if exporter != "trace" and _HAS_DYNAMO and (captured := _attempt("dynamo", job, faults)):
        return captured
    if isinstance(faults.get("dynamo"), FixedAxis):
        raise faults["dynamo"]
    # torch.export may have failed for another reason before it got there.
    on_values = traced and not lines_that_read_values(job.network, job.example).isdisjoint(traced.frozen)
    if on_values or "data-dependent" in str(faults.get("dynamo")).lower():
        where = f" (at {', '.join(traced.frozen[:3])})" if traced else ""
        raise EngineryError(
            f"The network's Python code depends on the values in a tensor{where}, so no one graph does it.",
            "Use torch.where or torch.cond there. If every real input takes the same branch, "
            "source.exporter: trace keeps the branch that the example takes.",
        )
    if traced:
        return traced
    raise EngineryError(
        "PyTorch cannot export the network. " + " ".join(f"{name}: {_root(e)}" for name, e in faults.items()),
        "Rewrite that part with other operators, or end the graph before it by naming a module in `outputs`. "
        "The log holds the tracebacks.",
    )


def _attempt(exporter: str, job: Job, faults: dict[str, Exception]) -> Exported | None:
    file = job.folder / exporter / "graph.onnx"
    file.parent.mkdir(exist_ok=True)
    try:
        return _trace(job, file) if exporter == "trace" else _dynamo(job, file)
    except Exception as error:
        traceback.print_exc()
        faults[exporter] = error
        return None


def _root(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: " + "".join(str(error).strip().splitlines()[:1])[:400]


def _trace(job: Job, file: Path) -> Exported:
    network: Any = job.network
    names = job.network.inputs
    with warnings.catch_warnings(record=True) as raised, traceable_functions():
        warnings.simplefilter("always", torch.jit.TracerWarning)
        # PyTorch's own layers check shapes in Python, harmlessly.
        warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=r"torch\.(?!jit)")
        if any(isinstance(module, torch.jit.ScriptModule) for module in network.modules()):
            network = torch.jit.trace(network, job.example, check_trace=False)
        torch.onnx.export(
            network,
            job.example,
            str(file),
            input_names=names,
            output_names=job.network.names,
            dynamic_axes={name: axes for name, axes in zip(names, job.dynamic) if axes},
            opset_version=_TRACE_OPSET,
            **({"dynamo": False} if _HAS_DYNAMO else {}),
        )
    signs = _FREEZES_A_VALUE + (_FREEZES_A_SIZE if any(job.dynamic) else ())
    frozen = [f"{Path(w.filename).name}:{w.lineno}" for w in raised if str(w.message).startswith(signs)]
    return Exported("trace", file, tuple(dict.fromkeys(frozen)))


def _dynamo(job: Job, file: Path) -> Exported:
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in job.dynamic)
    program = torch.export.export(
        job.network, job.example, dynamic_shapes=(shapes,) if any(shapes) else None, strict=False
    )
    given = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    symbols = []
    for node, axes in zip(given, job.dynamic):
        for axis, name in axes.items():
            size = node.meta["val"].shape[axis]
            if isinstance(size, int) or size.node.expr.is_number:
                raise FixedAxis(name)
            symbols.append((name, size))
    conditions = conditions_of(symbols)
    torch.onnx.export(
        program,
        input_names=job.network.inputs,
        output_names=job.network.names,
        opset_version=_DYNAMO_OPSET,
        dynamo=True,
        verbose=False,
    ).save(file, external_data=True)
    return Exported("dynamo", file, conditions=conditions)
