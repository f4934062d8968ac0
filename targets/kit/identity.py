"""An identity says when two kits give the same engine, or the same check.

`source_identity` and `runs_identity` are kept with imported engines, so an upgrade must not change them.
"""

import hashlib
import json
import math
from pathlib import Path
from typing import Any

from converters.errors import EngineryError
from targets.kit.script import files
from targets.kit.script.failure import Failure
from targets.kit.script.spec import GENERATED, read_build_spec, read_check_spec

# The fields of ONNX's messages that no builder reads.
_REMARKS = ("doc_string", "metadata_props", "producer_name", "producer_version", "model_version")
_SCALE_TOLERANCE = 1e-5


def kit_contents(kit: Path, verify: bool = False) -> files.Hashes:
    """The kit's list of files and hashes; with `verify`, only if the files still match it."""
    try:
        hashes = files.contents(kit)
        if verify:
            files.verify(kit, hashes)
    except Failure as error:
        raise EngineryError(error.cause, error.fix) from error
    return hashes


def engine_identity(kit: Path) -> str:
    """A hash of what determines the engine: the graph, its cache, the builder's settings and its code."""
    return files.engine_identity(kit_contents(kit), files.checker(kit))


def check_identity(kit: Path) -> str:
    """A hash of what determines the check of a given engine: the recorded runs, the limits and the code."""
    return files.check_identity(kit_contents(kit))


def source_identity(kit: Path, cache_sha256: str | None = None) -> str:
    """A hash of what the engine is built from: the graph, its cache or this one, the plugins and the spec."""
    hashes, spec = kit_contents(kit), spec_values(kit)[0]
    if cache_sha256:
        hashes[files.CALIBRATION] = cache_sha256
    others = [hashes.get(name) for name in (files.MODEL + ".data", files.CALIBRATION, *spec["kit_plugins"])]
    return _digest([_graph_digest(kit / files.MODEL), others, spec])


def have_same_scales(cache: Path, other: Path) -> bool:
    """Another kind of CPU adds in another order, and so calibrates to other last bits."""
    from converters.precision.quantization.cache import read_cache

    try:
        ours, theirs = read_cache(cache), read_cache(other)
    except EngineryError:  # a plan that quantizes nothing has no scales
        return False
    return ours.keys() == theirs.keys() and all(
        math.isclose(ours[name], theirs[name], rel_tol=_SCALE_TOLERANCE) for name in ours
    )


def runs_identity(kit: Path) -> str:
    """A hash of the check's limits, followed by one of its inputs unless those are generated.

    One kit's check stands for another's if its identity starts with the other's. So where a build has no
    samples, any inputs will do, and an upgrade may generate others.
    """
    hashes, check = kit_contents(kit), read_check_spec(kit)
    inputs = [{name: hashes[file] for name, file in run.inputs.items()} for run in check.runs]
    return _digest(_values(check.limits)) + ("" if check.inputs == GENERATED else _digest(inputs))


def spec_values(kit: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The build spec and the check spec. A field at its default is left out, since older kits lack it."""
    try:
        build, check = _values(read_build_spec(kit)), _values(read_check_spec(kit))
    except TypeError as error:
        cause = f"The kit '{kit}' has settings that this Enginery does not know: {error}."
        raise EngineryError(cause, "Import it with the Enginery that wrote it, or a later one.") from error
    check.pop("inputs", None)  # which only describes the runs
    return build, check


def _values(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        defaults = [(name, _values(item)) for name, item in value._field_defaults.items()]
        fields = ((name, _values(item)) for name, item in value._asdict().items())
        return dict(field for field in fields if field not in defaults)
    return [_values(item) for item in value] if isinstance(value, list | tuple) else value


def _graph_digest(path: Path) -> str:
    import onnx

    model = onnx.load(path, format="protobuf", load_external_data=False)
    messages: list[Any] = [model]
    for message in messages:
        for field in message.DESCRIPTOR.fields:  # not ListFields, which would copy the weights
            if field.name in _REMARKS:
                message.ClearField(field.name)
            elif field.message_type and not hasattr(inner := getattr(message, field.name), "DESCRIPTOR"):
                messages += inner
            elif field.message_type and message.HasField(field.name):
                messages.append(inner)
    return hashlib.sha256(model.SerializeToString(deterministic=True)).hexdigest()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
