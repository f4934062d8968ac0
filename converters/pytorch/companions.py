"""This module tells PyTorch's files apart, pairs code with weights, and finds a factory by reading it."""

import ast
import zipfile
from pathlib import Path
from typing import Literal

from converters.errors import EngineryError
from converters.frontends.companions import files_beside, nearest_in_name
from converters.frontends.files import check_file
from converters.frontends.frontend import Companions

_WEIGHTS = (".safetensors", ".pt", ".pth", ".pth.tar", ".bin", ".ckpt")
_MAKERS = ("build", "create", "make", "get_", "load_model", "model", "net")


def file_format(path: Path) -> Literal["program", "script", "pickle"]:
    """By content, since all are often .pt. `program` is torch.export's, and `script` is TorchScript."""
    if not zipfile.is_zipfile(path):
        return "pickle"
    with zipfile.ZipFile(path) as archive:
        names = {name.rsplit("/", 1)[-1] for name in archive.namelist()}
    if names & {"archive_format", "serialized_exported_program.json"}:
        return "program"
    return "script" if "constants.pkl" in names else "pickle"


def find_companions(file: Path) -> Companions:
    check_file(file, "the model's file")
    if file.suffix == ".py":
        weights = [each for each in files_beside(file, *_WEIGHTS) if file_format(each) == "pickle"]
        return _with_factory(file, nearest_in_name(file, weights))
    if file_format(file) != "pickle":
        return Companions(file)
    code = nearest_in_name(file, [each for each in files_beside(file, ".py") if _factory_in(each)])
    # With no code, PyTorch's process looks inside the file, and says which networks the weights fit.
    return _with_factory(code, file) if code else Companions(file)


def _with_factory(code: Path, weights: Path | None) -> Companions:
    if not (factory := _factory_in(code)):
        raise EngineryError(
            f"'{code.name}' has no function or class that makes a network with no arguments.",
            "Add one called `build`, or write source.factory and source.args in the config yourself.",
        )
    return Companions(code, weights, factory)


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
    positional = len(arguments.posonlyargs + arguments.args) - len(arguments.defaults)
    return positional + arguments.kw_defaults.count(None)


def _is_plain_module(node: ast.ClassDef) -> bool:
    methods = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}
    is_module = "forward" in methods or any("Sequential" in ast.unparse(base) for base in node.bases)
    return is_module and ("__init__" not in methods or _required(methods["__init__"]) <= 1)
