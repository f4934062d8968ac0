"""This stage measures the real engine on the validation data, where its device can be reached."""

from __future__ import annotations

import json
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from converters.errors import EngineryError, TransientError
from pipelines.stages.check import CheckEngine
from pipelines.stages.engine import BuildEngine
from pipelines.stages.kit import WriteKit
from pipelines.stages.measure import MeasureSource
from pipelines.stages.plan import PlanPrecision
from pipelines.stages.prepare import PrepareTarget
from pipelines.stages.stage import IMAGE_LIBRARIES, METRIC_LIBRARIES, StageTask
from pipelines.store.hashing import digest_of

if TYPE_CHECKING:
    from pathlib import Path

    from converters.findings import Findings
    from pipelines.config.compiled import Slice
    from pipelines.config.slices import BuildConfig
    from pipelines.execution.job import Job
    from pipelines.plan.steps import Step
    from pipelines.store.records import Result

_RAW = (
    "the ultralytics bundle's engine has raw outputs, which only Ultralytics decodes. The simulated figure "
    "is that of Enginery's head; `yolo val model=ultralytics/model.engine` gives the engine's"
)
_AGAIN = "Then build with --recheck."


class MeasureEngine(StageTask):
    kind = "validate"
    part_of = "BuildEngine"
    on_device = needs_driver = True
    libraries = ("numpy", *IMAGE_LIBRARIES, *METRIC_LIBRARIES)

    def requires(self) -> list[StageTask]:
        return self.upstream(MeasureSource, PlanPrecision, PrepareTarget, WriteKit, BuildEngine, CheckEngine)

    @staticmethod
    def configure(build: BuildConfig) -> Slice | None:
        """Samples that were only held out of calibration go to the device if a limit rests on them."""
        from converters.settings.precision import Sampling

        model, device = build.model, build.device
        data = model.validation.data if model.validation else model.accuracy.retain and model.calibration.data
        reachable = any(device["settings"]["transport"][way] for way in ("local", "python", "ssh", "docker"))
        if not (data and reachable and not build.problem and (kit := WriteKit.configure(build))):
            return None
        own = build.slice(Sampling.model_construct(data=data), part="val" if model.validation else "train")
        # A predictor reads these from a manifest. They are in the keys of the stages above.
        stated = {"prepare": PrepareTarget.configure(build)["portable"], "kit": kit["portable"]}
        settings = device["settings"] | own["settings"] | {"stated": stated}
        return {"settings": settings, "portable": device["portable"], "paths": own["paths"]}

    @staticmethod
    def content_key(step: Step, upstream: dict[str, Result]) -> str:
        """The figures and the limits of the plan are among its findings, and not in its files."""
        planned = upstream["plan"].findings["measurements"]
        read = [planned.get(key) for key in ("accuracy", "limits", "metric")]
        return digest_of([StageTask.content_key(step, upstream), read, _has_run(upstream)])

    @staticmethod
    def work(job: Job) -> Findings:
        from pathlib import Path

        from converters.data.dataset import open_samples
        from converters.data.images import PictureInput
        from converters.evaluate.engine import CHECK, measure_engine
        from converters.evaluate.reference import JUDGED, key_of, open_reference
        from converters.findings import Check, Findings
        from converters.graph.interface import Interface
        from targets.settings.build import Transport

        if not (_has_run(job.upstream) and JUDGED in job.upstream["plan"].files):
            return Findings()
        from pipelines.prediction.predictor import Predictor

        interface = Interface.read(job.file("prepare", "model.json"))
        if not interface.meanings:
            return Findings(checks=[Check.not_run(CHECK, _RAW)])
        judged = set(job.file("plan", JUDGED).read_text().split())
        transport = Transport.model_validate(job.settings["transport"])
        elsewhere = transport if transport.python or transport.ssh or transport.docker else None
        with ExitStack() as stack:
            every = stack.enter_context(
                open_samples(Path(job.settings["data"]), interface, job.settings["part"])
            )
            samples = [sample for sample in every if key_of(sample) in judged]
            pictures = [sample.entry for sample in samples if sample.entry]
            if len(pictures) < len(samples):
                return Findings(
                    checks=[Check.not_run(CHECK, "an engine is measured on pictures, not on arrays")]
                )
            feed = PictureInput.of(interface, [sample.entry for sample in every if sample.entry])
            described = interface.model_dump(mode="json")
            described["inputs"][0]["preprocess"] = feed.preprocess.model_dump(mode="json")
            folder = _build_folder(job, described)
            try:
                predictor = Predictor(folder, on="engine", transport=elsewhere, white_level=feed.white)
            except TransientError:
                raise
            except EngineryError as error:  # a board may build engines, and lack Pillow
                return Findings(checks=[Check.not_run(CHECK, f"{error.cause} {error.fix} {_AGAIN}")])
            stack.enter_context(predictor)
            reference = stack.enter_context(open_reference(job.folder("measure")))
            predictions = predictor.stream(picture.path for picture in pictures)
            return measure_engine(
                predictions, samples, reference, job.upstream["plan"].findings["measurements"]
            )


def _has_run(upstream: dict[str, Result]) -> bool:
    checks = upstream["check"].findings.get("checks", ())
    return any(check["name"] == "device" and check["status"] == "passed" for check in checks)


def _build_folder(job: Job, interface: dict[str, Any]) -> Path:
    """As much of a build's folder as a predictor reads."""
    folder = job.file("engine", "model.engine").parent
    plugins = {name: file for name, file in job.upstream["kit"].files.items() if name.startswith("plugins/")}
    for name, file in plugins.items():
        job.store.copy_out(file, str(folder / name))
    manifest = {
        "status": "built",
        "interface": interface,
        "files": list(plugins),
        "settings": job.settings["stated"],
    }
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder
