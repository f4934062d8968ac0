"""Which framework a source belongs to, and which files its export reads.

The scheduler asks on every run, so this uses the standard library alone and reads as little as it can.
`source` is `Source.model_dump(mode="json")`.
"""

import json
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from converters.errors import EngineryError
from converters.frontends import wire

_BY_SUFFIX = {
    suffix: framework
    for framework, suffixes in {
        "onnx": ".onnx",
        "caffe": ".prototxt .caffemodel",
        "tensorflow": ".pb .pbtxt .meta .index .ckpt .keras .h5 .hdf5 .json",
        "pytorch": ".py .pt .pth .pt2 .ts .torchscript .jit .safetensors .bin",
    }.items()
    for suffix in suffixes.split()
}
_ONNX_GRAPH, _GRAPH_INITIALIZER = 7, 5
_EXTERNAL_LOCATION = re.compile(rb"\x0a\x08location\x12")


def framework_of(source: Mapping[str, Any]) -> str:
    if source.get("framework"):
        return str(source["framework"])
    if source.get("factory") or source.get("module"):
        return "pytorch"
    if not source.get("path"):
        raise EngineryError(
            "source names no model.", "Give source.path, or source.module and source.factory."
        )
    if ".caffemodel" in Path(source.get("weights") or "").suffixes:
        return "caffe"
    path = Path(source["path"])
    if path.is_dir() or Path(f"{path}.index").exists() or Path(f"{path}.meta").exists():
        return "tensorflow"
    if path.suffix == ".ckpt" and zipfile.is_zipfile(path):  # Lightning's
        return "pytorch"
    for suffix in reversed(path.suffixes):  # as in deploy.prototxt.txt or best.pth.tar
        if suffix.lower() in _BY_SUFFIX:
            return _BY_SUFFIX[suffix.lower()]
    raise EngineryError(
        f"The name '{path.name}' does not tell which framework the model is from.",
        "Set source.framework to caffe, tensorflow, pytorch or onnx.",
    )


def runs_user_code(source: Mapping[str, Any]) -> bool:
    """Then only the export's depfile can tell all that it reads."""
    return any(source.get(key) for key in ("factory", "layers", "allow_pickle"))


def home_folder(source: Mapping[str, Any]) -> str:
    """The folder that a depfile's relative names start from: that of the user's code."""
    code = next(iter(source.get("layers") or ()), source.get("path"))
    return str(Path(code).parent if code else Path.cwd())


def source_files(source: Mapping[str, Any]) -> list[Path]:
    """The files that the source names or leads to. A missing or damaged one is for the export to name."""
    framework = framework_of(source)
    path, weights = (Path(source[key]) if source.get(key) else None for key in ("path", "weights"))
    files: list[Path] = []
    for named in (path, weights, *map(Path, source.get("depends", ()))):
        if named:
            files += _within(named)
            files += _checkpoint_parts(named) if framework == "tensorflow" else _shards(named)
    if framework == "onnx" and path and path.is_file():
        files += external_data(path)
    files += map(Path, source.get("layers", ()))
    return [file for file in dict.fromkeys(files) if file.is_file()]


def _within(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    inside = ((file, file.relative_to(path).parts) for file in sorted(path.rglob("*")))
    return [file for file, parts in inside if not any(p.startswith(".") or p == "__pycache__" for p in parts)]


def _checkpoint_parts(path: Path) -> list[Path]:
    """A TensorFlow checkpoint is named by any one of its files, or by their common prefix."""
    if path.name in ("saved_model.pb", "saved_model.pbtxt"):
        return _within(path.parent / "variables") + _within(path.parent / "assets")
    if path.is_dir() or not path.parent.is_dir():
        return []
    prefix = re.sub(r"\.(meta|index|data-\d+-of-\d+)$", "", path.name)
    part = re.compile(re.escape(prefix) + r"(\.meta|\.index|\.data-\d+-of-\d+)?")
    return sorted(file for file in path.parent.iterdir() if part.fullmatch(file.name))


def _shards(path: Path) -> list[Path]:
    """The files that an index such as model.safetensors.index.json spreads its weights over."""
    if not path.name.endswith(".index.json"):
        return []
    try:
        return [
            path.parent / name for name in sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
        ]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return []


def external_data(path: Path) -> list[Path]:
    """The files in which an ONNX model keeps its weights."""
    data = wire.mapped(path)
    names = set()
    try:
        for part in _parts_without_weights(data):
            for match in _EXTERNAL_LOCATION.finditer(data, part.start, part.end):
                length, start = wire.varint(data, match.end())
                names.add(data[start : start + min(length, 255)].decode(errors="replace"))
    except wire.Malformed:
        return []
    return [path.parent / name for name in sorted(names) if name.isprintable()]


def _parts_without_weights(data: wire.Buffer) -> Iterator[wire.Field]:
    """A large initializer holds its own data, so it need not be read at all."""
    for field in wire.fields(data):
        if (field.number, field.kind) != (_ONNX_GRAPH, wire.BYTES):
            yield field
            continue
        for part in wire.fields(data, field):
            if part.number != _GRAPH_INITIALIZER or part.end - part.start < 1 << 14:
                yield part
