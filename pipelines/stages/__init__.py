"""This package has a Luigi task for each stage of a build. Each is listed after all that it requires."""

import pkgutil

from pipelines.stages.stage import StageTask

_IN_ORDER = (
    "export:ExportOnnx",
    "clean:CleanOnnx",
    "calibrate:Calibrate",
    "measure:MeasureSource",
    "plan:PlanPrecision",
    "prepare:PrepareTarget",
    "preflight:CheckBundles",
    "kit:WriteKit",
    "engine:BuildEngine",
    "check:CheckEngine",
    "validate:MeasureEngine",
    "bundle:WriteBundles",
)

STAGES: dict[str, type[StageTask]] = {
    stage.kind: stage for stage in (pkgutil.resolve_name(f"{__name__}.{name}") for name in _IN_ORDER)
}

TASKS = tuple(dict.fromkeys(stage.reported_as() for stage in STAGES.values()))
"""The names under which reports list the stages, and after which a run can be told to stop."""
