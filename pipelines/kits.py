"""This module keeps track of the kits that were handed out, and of the engines that came back in them.

An imported engine is kept under what it was built from, so that it outlives the builder's code.
"""

import json
from pathlib import Path

from pipelines.plan.steps import Step
from pipelines.report.report import Report
from pipelines.store.gc import old_imports
from pipelines.store.hashing import digest_of
from pipelines.store.records import Result
from pipelines.store.store import Store, blob_name
from targets.kit.script.files import CALIBRATION


def remember_kits(report: Report, store: Store) -> None:
    for outcome in report.builds:
        if "kit" in outcome.done and outcome.status in ("kit", "failed"):
            name = f"kits/{outcome.done['kit'].result.facts['engine_identity']}"
            origin = {"config": outcome.build.config.path, "out": str(report.out.absolute())}
            if store.read(name) != origin:
                store.write(name, origin)


def origin_of_kit(identity: str, store: Store) -> dict[str, str]:
    """The `config` and `out` of the run that last handed this kit out, if they are still there."""
    origin = store.read(f"kits/{identity}")
    return dict(origin) if origin and Path(origin["config"]).is_file() else {}


def fits_int8_kit(theirs: Path, kit: Result, store: Store) -> bool:
    """Whether two kits with INT8 caches are built from the same, up to the last bits of their scales."""
    from targets.kit.identity import have_same_scales, source_identity

    if CALIBRATION not in kit.files or not (theirs / CALIBRATION).is_file():
        return False
    with store.scratch() as scratch:
        store.copy_out(kit.files[CALIBRATION], str(cache := scratch / CALIBRATION))
        return (
            have_same_scales(cache, theirs / CALIBRATION)
            and source_identity(theirs, kit.files[CALIBRATION].sha256) == kit.facts["source_identity"]
        )


def keep_imported(step: Step, sources: set[str], engine: Result, key: str, store: Store) -> None:
    """Pins an engine that is under `key`, since it cannot be made again here. Hold `pause_gc`."""
    for lasting in (_lasting_key(step, source) for source in sources):
        store.write(f"results/{lasting}", engine._asdict())
        store.write(f"pins/imported/{lasting}", {"results": [lasting, key], "recipes": []})


def imported_key(step: Step, kit: Result, store: Store) -> str | None:
    """The key of an imported engine that was built from what this kit holds, by whichever builder."""
    key = _lasting_key(step, kit.facts["source_identity"])
    if not store.result(key):
        _adopt_old_imports(step, kit, store)
    if not (engine := store.result(key)):
        return None
    if engine.findings["measurements"]["checked_with"].startswith(kit.facts["runs_identity"]):
        return key
    # No later step reads a verdict on other inputs, and an upgrade must not clear an engine that failed.
    verdict = store.backend.read(blob_name(engine.files["check.json"].sha256))
    return key if verdict and json.loads(verdict)["status"] != "failed" else None


def _lasting_key(step: Step, source: str) -> str:
    return digest_of(["imported", step.portable["declared"], source])


def _adopt_old_imports(step: Step, kit: Result, store: Store) -> None:
    """Keeps this target's old imports as new ones are kept, where we can tell what they were built from.

    Their own kits tell that, if the store still has them. So does `kit`, if only its builder differs.
    """
    declared = step.portable["declared"]
    old = old_imports(store).items()
    keys = {identity: key for key, identity in old if key == digest_of(["engine", declared, {}, identity])}
    if not keys:
        return
    from targets.kit.first_release import first_release_identities
    from targets.kit.identity import runs_identity, source_identity

    known: dict[str, str] = {}  # for an identity that covers the builder's code, the one that does not
    own: dict[str, str] = {}  # the same, where `known` holds that of `kit` for scales that are nearly its
    with store.scratch() as scratch:
        lasting = (kit.facts["source_identity"], kit.facts["runs_identity"])
        known.update(zip(first_release_identities(store.unpack(kit, scratch)), lasting, strict=True))
    for name in store.names("results"):
        facts = (store.read(name) or {}).get("findings", {}).get("facts", {})
        if facts.get("engine_identity") in keys and (theirs := store.result(name.rpartition("/")[2])):
            with store.scratch() as scratch:
                if fits_int8_kit(store.unpack(theirs, scratch), kit, store):
                    known[facts["engine_identity"]] = kit.facts["source_identity"]
                    own[facts["engine_identity"]] = source_identity(scratch)
                elif CALIBRATION not in theirs.files:  # else it waits for the build with its scales
                    known[facts["engine_identity"]] = source_identity(scratch)
                known[facts["check_identity"]] = runs_identity(scratch)
    for identity, key in keys.items():
        with store.pause_gc():
            if identity not in known or store.result(_lasting_key(step, known[identity])):
                continue
            if engine := store.result(key):
                measured = engine.findings["measurements"]
                measured["checked_with"] = known.get(measured["checked_with"], measured["checked_with"])
                keep_imported(step, {known[identity], own.get(identity, known[identity])}, engine, key, store)
                store.delete(f"pins/imported/{key}")
