"""From the one file that a user names, finds the rest of a model: its weights, prototxt or factory."""

import ast
import difflib
from collections.abc import Sequence
from pathlib import Path

from converters.errors import EngineryError
from converters.frontends.files import check_file
from converters.frontends.sources import framework_of
from converters.pytorch.formats import file_format
from converters.settings.source import Source

_TORCH_WEIGHTS = (".safetensors", ".pt", ".pth", ".pth.tar", ".bin", ".ckpt")
_MAKERS = ("build", "create", "make", "get_", "load_model", "model", "net")


def complete_source(file: Path) -> Source:
    framework = framework_of({"path": str(file)})
    if framework in ("caffe", "pytorch"):
        check_file(file, "the model's file")
    if framework == "caffe":
        if ".caffemodel" not in file.suffixes:
            return Source(path=file, weights=_nearest(file, _beside(file, ".caffemodel")))
        definitions = [each for each in _beside(file, ".prototxt") if "solver" not in each.name]
        prototxt = _nearest(file, [each for each in definitions if "deploy" in each.name] or definitions)
        if prototxt is None:
            raise EngineryError(f"There is no .prototxt beside '{file.name}'.", "Name the prototxt instead.")
        return Source(path=prototxt, weights=file)
    if framework == "pytorch" and file.suffix == ".py":
        weights = [each for each in _beside(file, *_TORCH_WEIGHTS) if file_format(each) == "pickle"]
        return _with_factory(file, _nearest(file, weights))
    if framework == "pytorch" and file_format(file) == "pickle":
        code = _nearest(file, [each for each in _beside(file, ".py") if _factory_in(each)])
        if code is None:
            raise EngineryError(
                f"'{file.name}' holds weights, and no Python file beside it defines a network.",
                "Name the Python file that builds the network, or save the model with torch.export.save.",
            )
        return _with_factory(code, file)
    return Source(path=file)


def _beside(file: Path, *endings: str) -> list[Path]:
    return sorted(each for each in file.parent.iterdir() if each.name.endswith(endings) and each.is_file())


def _nearest(file: Path, candidates: Sequence[Path]) -> Path | None:
    return max(
        candidates, key=lambda each: difflib.SequenceMatcher(None, file.stem, each.stem).ratio(), default=None
    )


def _with_factory(code: Path, weights: Path | None) -> Source:
    if not (factory := _factory_in(code)):
        raise EngineryError(
            f"'{code.name}' has no function or class that makes a network with no arguments.",
            "Add one called `build`, or write source.factory and source.args in the config yourself.",
        )
    return Source(path=code, factory=factory, weights=weights)


def _factory_in(code: Path) -> str | None:
    """A function that returns one of the file's classes or is named like a factory, else the last module."""
    try:
        text = code.read_bytes()
        body = ast.parse(text).body if b"torch" in text or b"transformers" in text else []
    except (SyntaxError, ValueError):
        return None
    functions = [node for node in body if isinstance(node, ast.FunctionDef) and not _required(node)]
    classes = [node for node in body if isinstance(node, ast.ClassDef) and node.bases]
    made = {node.name for node in classes}
    wrappers = [
        node.name
        for node in functions
        if any(isinstance(each, ast.Return) and _called(each.value) in made for each in ast.walk(node))
    ]
    named = [node.name for node in functions if node.name.lower().startswith(_MAKERS)]
    plain = [node.name for node in reversed(classes) if _is_plain_module(node)]
    return next(iter([name for name in named if name in wrappers] + wrappers + named + plain), None)


def _called(node: ast.expr | None) -> str:
    return ast.unparse(node.func) if isinstance(node, ast.Call) else ""


def _required(function: ast.FunctionDef) -> int:
    arguments = function.args
    return (
        len(arguments.posonlyargs + arguments.args)
        - len(arguments.defaults)
        + arguments.kw_defaults.count(None)
    )


def _is_plain_module(node: ast.ClassDef) -> bool:
    methods = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}
    is_module = "forward" in methods or any("Sequential" in ast.unparse(base) for base in node.bases)
    return is_module and ("__init__" not in methods or _required(methods["__init__"]) <= 1)
