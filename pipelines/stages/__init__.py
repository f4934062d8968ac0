"""The stages of a build, as Luigi tasks. Each file has one, and each comes after all that it requires."""

from pipelines.stages.bundle import WriteBundles
from pipelines.stages.calibrate import Calibrate
from pipelines.stages.check import CheckEngine
from pipelines.stages.clean import CleanOnnx
from pipelines.stages.engine import BuildEngine
from pipelines.stages.export import ExportOnnx
from pipelines.stages.kit import WriteKit
from pipelines.stages.plan import PlanPrecision
from pipelines.stages.preflight import CheckBundles
from pipelines.stages.prepare import PrepareTarget
from pipelines.stages.stage import StageTask

_IN_ORDER = (
    ExportOnnx,
    CleanOnnx,
    Calibrate,
    PlanPrecision,
    PrepareTarget,
    CheckBundles,
    WriteKit,
    BuildEngine,
    CheckEngine,
    WriteBundles,
)

STAGES: dict[str, type[StageTask]] = {stage.kind: stage for stage in _IN_ORDER}

TASKS = tuple(dict.fromkeys(stage.reported_as() for stage in _IN_ORDER))
"""The names under which reports list the stages, and after which a run can be told to stop."""
