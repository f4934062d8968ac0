"""This module tells a source's format, and names a damaged file, before TensorFlow starts."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from converters.errors import EngineryError, suggest
from converters.frontends import wire
from converters.frontends.files import check_file, truncated

if TYPE_CHECKING:
    from converters.settings.source import Source

Kind = Literal["saved_model", "frozen_graph", "checkpoint", "keras"]

SAVED_MODEL = ("saved_model.pb", "saved_model.pbtxt")
CHECKPOINT_PART = re.compile(r"\.(meta|index|data-\d+-of-\d+)$")
_HDF5 = b"\x89HDF\r\n\x1a\n"
_TABLE_FOOTER = bytes.fromhex("57fb808b247547db")
_KEYS_OF: dict[str, tuple[Kind, ...]] = {
    "tags": ("saved_model",),
    "signature": ("saved_model",),
    "weights": ("checkpoint", "keras"),
    "layers": ("keras",),
}


class ModelFiles(NamedTuple):
    kind: Kind
    graph: Path
    """The file that describes the network."""
    weights: Path | None = None
    """A checkpoint's prefix, or a Keras weights file."""


def locate(source: Source) -> ModelFiles:
    files = _files(source.file, source.weights)
    for key, kinds in _KEYS_OF.items():
        if getattr(source, key) and files.kind not in kinds:
            raise EngineryError(
                f"source.{key} does not apply to '{files.graph.name}', whose format is {files.kind}.",
                "Remove the key.",
            )
    return files


def is_checkpoint_prefix(path: Path) -> bool:
    return any(Path(f"{path}.{end}").exists() for end in ("meta", "index"))


def _files(path: Path, weights: Path | None) -> ModelFiles:
    if path.is_dir():
        path = _model_in(path)
    if CHECKPOINT_PART.search(path.name) or is_checkpoint_prefix(path):
        return _checkpoint(path, weights)
    check_file(path)
    if path.name in SAVED_MODEL:
        _check_protobuf(path)
        variables = path.parent / "variables" / "variables"
        has_variables = any(variables.parent.glob("variables.*"))
        return ModelFiles("saved_model", path, _bundle(variables) if has_variables else None)
    with path.open("rb") as file:
        head = file.read(len(_HDF5))
    if head.startswith((_HDF5, b"PK")) or path.suffix.lower() in (".keras", ".h5", ".hdf5", ".json"):
        if weights:
            check_file(weights, "source.weights")
        return ModelFiles(kind="keras", graph=path, weights=weights)
    if head[4:] == b"TFL3":
        fix = "Give the SavedModel that it was made from."
        raise EngineryError(f"'{path.name}' is a TensorFlow Lite model.", fix)
    _check_protobuf(path)
    return ModelFiles(kind="frozen_graph", graph=path)


def _model_in(folder: Path) -> Path:
    """Also looks one level down, where the model zoo and TensorFlow Serving keep a SavedModel."""
    nested = [f"*/{name}" for name in SAVED_MODEL]
    for patterns in (SAVED_MODEL, nested, ["*.meta"], ["*.pb", "*.keras", "*.h*5"]):
        found = sorted(file for pattern in patterns for file in folder.glob(pattern))
        if len(found) == 1:
            return found[0]
        if found:
            names = ", ".join(file.relative_to(folder).as_posix() for file in found)
            raise EngineryError(f"'{folder.name}' holds several models: {names}.", "Name one in source.path.")
    raise EngineryError(
        f"The folder '{folder.name}' holds no saved_model.pb and no checkpoint with a .meta file.",
        f"Name the model in source.path. {suggest('saved_model', sorted(e.name for e in folder.iterdir()))}",
    )


def _checkpoint(path: Path, weights: Path | None) -> ModelFiles:
    meta = Path(f"{_prefix(path)}.meta")
    if not meta.exists() and Path(f"{_prefix(path)}.index").exists():
        raise EngineryError(
            f"The checkpoint '{_prefix(path).name}' has no .meta file, so it holds weights but no network.",
            "Restore it in the code that trained it, and export a SavedModel.",
        )
    check_file(meta)
    _check_protobuf(meta)
    prefix = _prefix(weights or path)
    # Until TensorFlow 0.12 a checkpoint was one file.
    return ModelFiles(kind="checkpoint", graph=meta, weights=prefix if prefix.is_file() else _bundle(prefix))


def _prefix(path: Path) -> Path:
    return path.with_name(CHECKPOINT_PART.sub("", path.name))


def _bundle(prefix: Path) -> Path:
    index = Path(f"{prefix}.index")
    check_file(index, "the checkpoint's index")
    if wire.mapped(index)[-len(_TABLE_FOOTER) :] != _TABLE_FOOTER:
        raise truncated(index, "its footer is missing")
    shards = sorted(file for file in prefix.parent.iterdir() if file.name.startswith(f"{prefix.name}.data-"))
    for shard in shards or [Path(f"{prefix}.data-00000-of-00001")]:
        if not shard.is_file() or shard.stat().st_size:  # a device with no variables leaves an empty shard
            check_file(shard, "the checkpoint's data")
    return prefix


def _check_protobuf(path: Path) -> None:
    data = wire.mapped(path)
    if path.suffix == ".pbtxt" or re.match(rb"\s*(#.*\s+)*(node|versions|library) *\{", data[:4096]):
        return
    try:
        list(wire.fields(data))
    except wire.Malformed as error:
        if isinstance(error, wire.Truncated) and data[:1] in (b"\x08", b"\x0a", b"\x12"):
            raise truncated(path, str(error)) from error
        raise EngineryError(
            f"'{path.name}' is not a TensorFlow graph: {error}.",
            "Give a SavedModel, a frozen graph, a checkpoint's .meta or a Keras file.",
        ) from error
