"""Builds a release again in an empty store, and says how each file compares."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from converters.errors import EngineryError
from pipelines import session
from pipelines.execution.execute import timing_cache_name
from pipelines.plan.planner import make_plan
from pipelines.plan.steps import Build
from pipelines.release.archive import verify_archive
from pipelines.release.create import gather
from pipelines.release.lock import Lock
from pipelines.report.outcome import Outcome
from pipelines.request import Request
from pipelines.stages.engine import TIMING_CACHE
from pipelines.store.hashing import digest_of_file
from pipelines.store.store import Store
from targets.build import run_kit
from targets.settings.build import Transport

IDENTICAL, EQUIVALENT, DIFFERENT = "identical", "equivalent", "different"
_MOST_TRIES, _RETRY_SECONDS = 60, 60
_OTHER_INPUTS = (": file ", ": setting ", ": the samples ", " (read by the ")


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
        request = replace(request, store=store.location, out=folder / "out")
        builds = [build for build in make_plan(request, store.memo).builds if build.name in lock.builds]
        if not builds:
            raise EngineryError(
                "The config has none of the release's builds.", "Give the --config that made it."
            )
        _seed_timing_caches(builds, folder / "released", store)
        report = session.run(replace(request, models=tuple({build.model for build in builds})))
        if report.error:
            raise EngineryError(report.error)
        outcomes = {
            outcome.build.name: outcome for outcome in report.builds if outcome.build.name in lock.builds
        }
        again = gather(
            [outcome for outcome in outcomes.values() if not outcome.error],
            store,
            folder / "rebuilt",
            lock.format == 1 or lock.includes_samples,
        )
        narrowed = request.models or request.targets or request.precisions
        judge = _Judge(lock, again, folder)
        verdicts: dict[str, Verdict] = {}
        for name in outcomes if narrowed else lock.builds:
            for file in sorted(lock.files | again.files):
                if file.startswith(f"{name}/") or file.rpartition("/")[0] == name.partition("/")[0]:
                    verdicts[file] = verdicts.get(file) or Verdict(
                        file, *judge.file(file, name, outcomes.get(name))
                    )
        return list(verdicts.values())


def _seed_timing_caches(builds: list[Build], released: Path, store: Store) -> None:
    """With the release's timings, TensorRT chooses the same kernels again. A device's cache only grows."""
    caches = [(path, build) for build in builds if (path := released / build.name / TIMING_CACHE).exists()]
    for path, build in sorted(caches, key=lambda pair: pair[0].stat().st_size):
        store.keep_timing_cache(timing_cache_name(build.steps["engine"]), path.read_bytes())


class _Judge:
    def __init__(self, released: Lock, rebuilt: Lock, folder: Path) -> None:
        self._released = released
        self._rebuilt = rebuilt
        self._folder = folder
        self._tries: dict[str, int | None] = {}

    def file(self, file: str, build: str, outcome: Outcome | None) -> tuple[str, str]:
        if self._same(file):
            return IDENTICAL, ""
        if outcome is None:
            return DIFFERENT, "the config no longer has this build"
        if outcome.error:
            return DIFFERENT, outcome.error.splitlines()[0]
        if file.endswith(TIMING_CACHE):
            return EQUIVALENT, "holds only the builder's timings"
        drift = list(self._released.drift(outcome.build))
        cause = "; ".join(drift[:3])
        if file not in self._rebuilt.files:
            return (
                DIFFERENT,
                "its target cannot be reached from here"
                if outcome.status == "kit"
                else f"not made again. {cause}",
            )
        if file not in self._released.files:
            return DIFFERENT, f"not in the release. {cause}"
        if any(words in change for words in _OTHER_INPUTS for change in drift):
            return DIFFERENT, cause
        verdict, why = self._by_kind(file, build, outcome)
        return verdict, f"{why} ({cause})" if cause else why

    def _same(self, file: str) -> bool:
        return self._released.files.get(file) == self._rebuilt.files.get(file)

    def _by_kind(self, file: str, build: str, outcome: Outcome) -> tuple[str, str]:
        """Only reached when the inputs and settings are the release's."""
        then, now = self._released.builds[build], self._rebuilt.builds[build]
        if self._rebuilt.files[file] == self._rebuilt.files.get(f"{build}/model.engine"):
            graph, why = self.file(f"{build}/model.onnx", build, outcome)
            if graph == DIFFERENT:
                return DIFFERENT, f"its graph differs: {why}"
            if graph == IDENTICAL and (
                tries := self._tries_to_repeat(outcome, self._released.files[file].sha256)
            ):
                return IDENTICAL, f"on build {tries}: TensorRT-RTX gives one of several byte strings"
            if then.verified and now.verified:
                return EQUIVALENT, "both engines matched their graph on a device, within the budget"
            return (
                DIFFERENT,
                "TensorRT does not repeat its bytes, and no device has run both engines to compare them",
            )
        if file.endswith("manifest.json"):
            return EQUIVALENT, "records the same inputs and settings"
        if not file.startswith(f"{build}/"):
            return self._graphs(
                file.removesuffix(".data"),
                outcome,
                "export" if "exported" in file.rpartition("/")[2] else "clean",
            )
        if outcome.precision == "fp32" and file.removesuffix(".data") == f"{build}/model.onnx":
            return self._graphs(file.removesuffix(".data"), outcome, "prepare")
        quantized = file.removeprefix(f"{build}/").startswith(("model.onnx", "calibration.cache", "nvdla/"))
        if quantized and then.within_budget and now.within_budget:
            clean, why = self.file(f"{outcome.model}/clean.onnx", build, outcome)
            if clean != DIFFERENT:
                return EQUIVALENT, "both held the accuracy budget against the same FP32 model"
        return DIFFERENT, "other bytes from the same inputs and settings"

    def _tries_to_repeat(self, outcome: Outcome, wanted: str) -> int | None:
        """RTX orders some records by their address in memory, and builds in a moment: it may be
        asked again.
        """
        settings = outcome.build.steps["engine"].settings
        if wanted not in self._tries and settings["builder"] == "rtx" and settings["transport"]["local"]:
            self._tries[wanted] = None
            store, deadline = Store(str(self._folder / "store")), time.monotonic() + _RETRY_SECONDS
            with store.scratch() as scratch:
                kit = store.unpack(outcome.done["kit"].result, scratch / "kit")
                for tries in range(2, _MOST_TRIES + 1):
                    run_kit(
                        kit, Transport.model_validate(settings["transport"]), scratch, scratch / TIMING_CACHE
                    )
                    if digest_of_file(scratch / "model.engine") == wanted:
                        self._tries[wanted] = tries
                    if self._tries[wanted] or time.monotonic() > deadline:
                        break
        return self._tries.get(wanted)

    def _graphs(self, file: str, outcome: Outcome, kind: str) -> tuple[str, str]:
        from converters.data.generated import probes
        from converters.evaluate.compare import compare
        from converters.evaluate.runtime import Session
        from converters.graph.interface import Interface

        sidecar = self._folder / "interface.json"
        stored = outcome.done[kind].result.files[Path(file).with_suffix(".json").name]
        Store(str(self._folder / "store")).copy_out(stored, str(sidecar))
        try:
            then, now = (Session(self._folder / side / file) for side in ("released", "rebuilt"))
            check = compare(
                "rebuild", ((then.run(feeds), now.run(feeds)) for feeds in probes(Interface.read(sidecar)))
            )
        except EngineryError as error:
            return DIFFERENT, f"the two could not be compared: {error.cause.splitlines()[0]}"
        return (
            (EQUIVALENT, "both compute the same outputs")
            if check.status == "passed"
            else (DIFFERENT, check.detail)
        )
