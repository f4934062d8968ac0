"""This module builds a release again in an empty store, and says how each file compares."""

import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from converters.errors import EngineryError
from pipelines import session
from pipelines.plan.planner import make_plan
from pipelines.plan.steps import Build
from pipelines.release.archive import verify_archive
from pipelines.release.create import gather
from pipelines.release.lock import Lock
from pipelines.report.manifest import PREPARED, SIMULATION
from pipelines.report.outcome import Outcome
from pipelines.report.predictor_package import PACKAGE
from pipelines.request import Request
from pipelines.stages.engine import TIMING_CACHE
from pipelines.store.hashing import digest_of_file
from pipelines.store.store import Store
from targets.build import run_kit
from targets.settings.build import Transport

IDENTICAL, EQUIVALENT, DIFFERENT = "identical", "equivalent", "different"
_MOST_TRIES, _RETRY_SECONDS = 60, 60


class Verdict(NamedTuple):
    file: str
    verdict: str
    why: str = ""


def rebuild(archive: Path, lock: Lock, request: Request) -> list[Verdict]:
    """The user's own store and out/ are not touched."""
    with tempfile.TemporaryDirectory(prefix="enginery-") as temporary:
        folder = Path(temporary)
        verify_archive(archive, unpack_to=folder / "released")
        store = Store(str(folder / "store"))
        request = replace(
            request, store=store.location, out=folder / "out", commits=tuple(lock.commits.items())
        )
        builds = [build for build in make_plan(request, store).builds if build.name in lock.builds]
        if not builds:
            cause = "The config has none of the release's builds."
            raise EngineryError(cause, "Give the --config that made it.")
        _seed_timing_caches(builds, folder / "released", store)
        report = session.run(replace(request, models=tuple({build.model for build in builds})))
        if report.error:
            raise EngineryError(report.error)
        outcomes = {o.build.name: o for o in report.builds if o.build.name in lock.builds}
        whole = [outcome for outcome in outcomes.values() if not outcome.error]
        again = gather(whole, store, folder / "rebuilt", lock.format == 1 or lock.includes_samples)
        comparison = _Comparison(lock, again, folder, store)
        verdicts: dict[str, Verdict] = {}
        for name in outcomes if request.is_narrowed else lock.builds:
            for file in sorted(lock.files | again.files):
                belongs = file.startswith(f"{name}/") or file.rpartition("/")[0] == name.partition("/")[0]
                if belongs and file not in verdicts:
                    verdicts[file] = Verdict(file, *comparison.file(file, outcomes.get(name)))
        return list(verdicts.values())


def _seed_timing_caches(builds: list[Build], released: Path, store: Store) -> None:
    """With the release's timings, TensorRT chooses the same kernels again. A device's cache only grows."""
    caches = [(path, build) for build in builds if (path := released / build.name / TIMING_CACHE).exists()]
    for path, build in sorted(caches, key=lambda pair: pair[0].stat().st_size):
        store.keep_timing_cache(build.steps["engine"].timing_cache_name, path.read_bytes())


@dataclass
class _Comparison:
    """This holds a release beside its rebuild, and gives each file a verdict with the reason."""

    released: Lock
    rebuilt: Lock
    folder: Path
    store: Store
    tries: dict[str, int | None] = field(default_factory=dict)

    def file(self, file: str, outcome: Outcome | None) -> tuple[str, str]:
        if self.released.files.get(file) == self.rebuilt.files.get(file):
            return IDENTICAL, ""
        if outcome is None:
            return DIFFERENT, "the config no longer has this build"
        if outcome.error:
            return DIFFERENT, outcome.error.splitlines()[0]
        if file.endswith(TIMING_CACHE):
            return EQUIVALENT, "holds only the builder's timings"
        if file.removeprefix(f"{outcome.build.name}/").startswith(PACKAGE):
            return EQUIVALENT, "is Enginery's own code, of another version"
        if file.removeprefix(f"{outcome.build.name}/").startswith(SIMULATION):
            graph, why = self.file(f"{outcome.build.name}/model.onnx", outcome)
            return (DIFFERENT, why) if graph == DIFFERENT else (EQUIVALENT, "simulates an equivalent graph")
        drift = list(self.released.drift(outcome.build))
        cause = "; ".join(change.text for change in drift[:3])
        if file not in self.rebuilt.files and outcome.status == "kit":
            return DIFFERENT, "its target cannot be reached from here"
        if file not in self.rebuilt.files:
            return DIFFERENT, f"not made again. {cause}"
        if file not in self.released.files:
            return DIFFERENT, f"not in the release. {cause}"
        if any(change.of_inputs for change in drift):
            return DIFFERENT, cause
        verdict, why = self._by_kind(file, outcome)
        return verdict, f"{why} ({cause})" if cause else why

    def _by_kind(self, file: str, outcome: Outcome) -> tuple[str, str]:
        """Only reached when the inputs and settings are the release's."""
        build, graph = outcome.build.name, file.removesuffix(".data")
        if self.rebuilt.files[file] == self.rebuilt.files.get(f"{build}/model.engine"):
            return self._engines(file, outcome)
        if file.endswith("manifest.json"):
            return EQUIVALENT, "records the same inputs and settings"
        if not file.startswith(f"{build}/"):
            return self._graphs(graph, outcome, "export" if graph.endswith("/exported.onnx") else "clean")
        if outcome.precision == "fp32" and graph == f"{build}/model.onnx":
            return self._graphs(graph, outcome, "prepare")
        quantized = file.removeprefix(f"{build}/").startswith(PREPARED)
        held = self.released.builds[build].within_budget and self.rebuilt.builds[build].within_budget
        if quantized and held and self.file(f"{outcome.model}/clean.onnx", outcome)[0] != DIFFERENT:
            return EQUIVALENT, "both held the accuracy budget against the same FP32 model"
        return DIFFERENT, "other bytes from the same inputs and settings"

    def _engines(self, file: str, outcome: Outcome) -> tuple[str, str]:
        build, wanted = outcome.build.name, self.released.files[file].sha256
        graph, why = self.file(f"{build}/model.onnx", outcome)
        if graph == DIFFERENT:
            return DIFFERENT, f"its graph differs: {why}"
        if graph == IDENTICAL and (tries := self._tries_to_repeat(outcome, wanted)):
            return IDENTICAL, f"on build {tries}: TensorRT-RTX gives one of several byte strings"
        if self.released.builds[build].verified and self.rebuilt.builds[build].verified:
            return EQUIVALENT, "both engines matched their graph on a device, within the budget"
        why = "TensorRT does not repeat its bytes, and no device has run both engines to compare them"
        return DIFFERENT, why

    def _tries_to_repeat(self, outcome: Outcome, wanted: str) -> int | None:
        """RTX orders some records by their address in memory, and builds so fast that we can ask again."""
        settings = outcome.build.steps["engine"].settings
        transport = Transport.model_validate(settings["transport"])
        if wanted not in self.tries and settings["builder"] == "rtx" and transport.local:
            self.tries[wanted], deadline = None, time.monotonic() + _RETRY_SECONDS
            with self.store.scratch() as scratch:
                kit = self.store.unpack(outcome.done["kit"].result, scratch / "kit")
                for tries in range(2, _MOST_TRIES + 1):
                    run_kit(kit, transport, scratch, scratch / TIMING_CACHE)
                    if digest_of_file(scratch / "model.engine") == wanted:
                        self.tries[wanted] = tries
                    if self.tries[wanted] or time.monotonic() > deadline:
                        break
        return self.tries.get(wanted)

    def _graphs(self, file: str, outcome: Outcome, kind: str) -> tuple[str, str]:
        from converters.data.generated import probes
        from converters.evaluate.compare import compare
        from converters.evaluate.runtime import Session
        from converters.graph.interface import Interface

        sidecar = self.folder / "interface.json"
        stored = outcome.done[kind].result.files[Path(file).with_suffix(".json").name]
        self.store.copy_out(stored, str(sidecar))
        try:
            then, now = (Session(self.folder / side / file) for side in ("released", "rebuilt"))
            runs = ((then.run(feeds), now.run(feeds)) for feeds in probes(Interface.read(sidecar)))
            check = compare("rebuild", runs)
        except EngineryError as error:
            return DIFFERENT, f"the two could not be compared: {error.cause.splitlines()[0]}"
        if check.status != "passed":
            return DIFFERENT, check.detail
        return EQUIVALENT, "both compute the same outputs"
