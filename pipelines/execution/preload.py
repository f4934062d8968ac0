"""Imports the stages' libraries once, for the steps' processes to inherit. Never a framework."""

import contextlib
import importlib

from pipelines.plan.steps import KINDS

# What a stage imports only when it needs it, but needs for most models.
_LATE_IMPORTS = {
    "export": ("converters.onnx.frontend",),
    "prepare": ("converters.precision.apply", "targets.lowering.proof"),
}


def preload(kinds: set[str]) -> None:
    with contextlib.suppress(Exception):  # the step that needs the library fails with the reason
        importlib.import_module("pipelines.execution.child")
        for kind in filter(kinds.__contains__, KINDS):
            for module in (*KINDS[kind].code, *_LATE_IMPORTS.get(kind, ())):
                importlib.import_module(module)
        if not kinds.isdisjoint(("calibrate", "plan", "kit")):
            importlib.import_module("PIL.Image").init()  # its readers for each format
        if "clean" in kinds:
            from converters.cleanup.passes.simplify import load_onnxsim

            load_onnxsim()
