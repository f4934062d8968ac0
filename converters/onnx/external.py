"""This module checks a model's external data, and lets it be read through the links that caches make.

ONNX's libraries refuse every link, since a downloaded model could use one to pull a private file into the
graph. But a hub's cache, DVC and git-annex keep all their files as links, so those are told apart here.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import onnx_ir as ir

from converters.errors import EngineryError
from converters.frontends.files import check_file, truncated

_CONTENT_HASH = re.compile(r"[0-9a-f]{30}")
Replace = Callable[[ir.TensorProtocol], None]


def attach_external_data(model: ir.Model, path: Path) -> None:
    """Refuses bad data files, and points each tensor of a linked one at the real file."""
    tensors = list(_external_tensors(model))
    ends: dict[str, int] = {}
    for tensor, _ in tensors:
        location = str(tensor.location)
        ends[location] = max(ends.get(location, 0), (tensor.offset or 0) + tensor.nbytes)
    files = {location: _checked(path, location, end) for location, end in ends.items()}
    linked = {location: file.resolve() for location, file in files.items() if is_linked(file)}
    for tensor, replace in tensors:
        if real := linked.get(str(tensor.location)):
            layout = tensor.offset, tensor.length, tensor.dtype
            replace(ir.ExternalTensor(real, *layout, shape=tensor.shape, name=tensor.name or ""))


def is_linked(file: Path) -> bool:
    return file.is_symlink() or (file.exists() and file.stat().st_nlink > 1)


def _external_tensors(model: ir.Model) -> Iterator[tuple[ir.ExternalTensor, Replace]]:
    for graph in model.graphs():
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                yield value.const_value, partial(setattr, value, "const_value")
        for node in graph:
            for name, attribute in node.attributes.items():
                if isinstance(attribute.value, ir.ExternalTensor):
                    yield attribute.value, partial(_set_attribute, node, name)


def _set_attribute(node: ir.Node, name: str, tensor: ir.TensorProtocol) -> None:
    node.attributes[name] = ir.AttrTensor(name, tensor)


def _checked(model: Path, location: str, end: int) -> Path:
    if Path(location).is_absolute() or ".." in Path(location).parts:
        raise EngineryError(
            f"'{model.name}' keeps weights in '{location}', outside its own folder, which ONNX forbids.",
            "Save the model again with its external data beside it.",
        )
    data = model.parent / location
    if data.is_symlink() and not data.exists():
        raise EngineryError(
            f"'{model.name}' keeps its weights in '{location}', a link to a file that is not there.",
            "Fetch it, as with `dvc pull` or `git annex get`. Copy linked files with `cp -L`.",
        )
    if not data.exists():
        raise EngineryError(
            f"'{model.name}' keeps its weights in '{location}', which is not beside it.",
            "Copy that file along with the model, under the same name.",
        )
    if not _belongs_to(data.resolve(), model):
        raise EngineryError(
            f"'{location}' is a link to '{data.resolve()}', which is neither with the model nor in a cache.",
            "If that file does hold the weights, copy the model and its data into one folder with `cp -L`.",
        )
    check_file(data, "external data")
    if data.stat().st_size < end:
        raise truncated(data, f"'{model.name}' reads it up to byte {end:,}")
    return data


def _belongs_to(real: Path, model: Path) -> bool:
    """Whether a file lies with the model, or is named by a hash, which a stranger can't guess."""
    folders = (model.parent.resolve(), model.resolve().parent)
    return any(map(real.is_relative_to, folders)) or bool(_CONTENT_HASH.search(real.name))
