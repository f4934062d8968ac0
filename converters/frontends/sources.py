"""This module has the table of front ends, and says which of them a source belongs to and what it reads.

The scheduler asks on every run, so this uses the standard library alone and reads as little as it can.
"""

from pathlib import Path

from converters.caffe.frontend import CaffeFrontend
from converters.errors import EngineryError
from converters.families.names import PREFIXES
from converters.families.table import FAMILIES
from converters.frontends.frontend import Frontend, StoredSource
from converters.onnx.frontend import OnnxFrontend
from converters.pytorch.frontend import PyTorchFrontend
from converters.tensorflow.frontend import TensorFlowFrontend

FRONTENDS: dict[str, Frontend] = {
    each.name: each for each in (PyTorchFrontend(), CaffeFrontend(), TensorFlowFrontend(), OnnxFrontend())
}
"""Of two that claim a source, the earlier has it."""


def frontend_of(source: StoredSource) -> Frontend:
    is_code = source.get("factory") or source.get("module")
    if not is_code and (family := next((each for each in FAMILIES if each.claims(source)), None)):
        return family
    if source.get("name"):
        prefixes = ", ".join(f"{prefix}:" for prefix in PREFIXES)
        fix = f"Begin it with one of {prefixes} and give no factory. A file goes in source.path."
        raise EngineryError(f"source.name '{source['name']}' names no published model.", fix)
    if source.get("framework"):
        return FRONTENDS[source["framework"]]
    if not any(source.get(key) for key in ("path", "module", "factory")):
        fix = "Give source.path, or source.module and source.factory."
        raise EngineryError("source names no model.", fix)
    if claimant := next((each for each in FRONTENDS.values() if each.claims(source)), None):
        return claimant
    path = Path(source["path"])
    for suffix in reversed(path.suffixes):  # as in deploy.prototxt.txt or best.pth.tar
        for frontend in FRONTENDS.values():
            if suffix.lower() in frontend.suffixes:
                return frontend
    *others, last = FRONTENDS
    raise EngineryError(
        f"The name '{path.name}' does not tell which framework the model is from.",
        f"Set source.framework to {', '.join(others)} or {last}.",
    )


def runs_user_code(source: StoredSource) -> bool:
    """Then only the export's depfile can tell all that it reads."""
    return any(source.get(key) for key in ("factory", "layers", "allow_pickle", "trust_remote_code"))


def home_folder(source: StoredSource) -> str:
    """The folder that a depfile's relative names start from: that of the user's code."""
    code = next(iter(source.get("layers") or ()), source.get("path"))
    return str(Path(code).parent if code else Path.cwd())


def source_files(source: StoredSource) -> list[Path]:
    """The files that the source names or leads to. A missing or damaged one is for the export to name."""
    frontend = frontend_of(source)
    files: list[Path] = []
    for named in filter(None, (source.get("path"), source.get("weights"), *source.get("depends", ()))):
        files += frontend.files_of(Path(named)) + frontend.files_behind(Path(named))
    files += map(Path, source.get("layers", ()))
    return [file for file in dict.fromkeys(files) if file.is_file()]
