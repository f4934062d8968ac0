"""Finds the TensorRT names that the builder can reach in a given release, by reading its source.

The builder gates every difference between releases on `version` or `spec.rtx`, so those tests can be
decided here. A variable's name tells which TensorRT class it holds.
"""

import ast
from pathlib import Path

from converters.predictor import cuda
from targets.kit.script import main
from targets.kit.script.spec import RTX_API, TACTIC_SOURCES, parse_version

CLASSES = {
    "builder": "Builder",
    "network": "INetworkDefinition",
    "config": "IBuilderConfig",
    "parser": "OnnxParser",
    "profile": "IOptimizationProfile",
    "calibration": "IOptimizationProfile",
    "layer": "ILayer",
    "tensor": "ITensor",
    "output": "ITensor",
    "engine": "ICudaEngine",
    "context": "IExecutionContext",
    "runtime": "Runtime",
    "inspector": "EngineInspector",
    "registry": "IPluginRegistry",
    "timings": "ITimingCache",
}
MODULES = {
    path: ast.parse(path.read_text())
    for part in (main, cuda)
    for path in Path(part.__file__).parent.glob("*.py")
}


def names_used(release):
    """Names such as `Builder.create_network` and `BuilderFlag.FP16`. `release` is a version or `rtx`."""
    reader = _Reader(release)
    reader.follow("main", "main")
    sources = (name for name, (first, gone) in TACTIC_SOURCES.items() if first <= reader.version < gone)
    return reader.names | {f"TacticSource.{name.upper()}" for name in sources}


class _Reader:
    def __init__(self, release):
        self.rtx = release == "rtx"
        self.version = RTX_API if self.rtx else parse_version(release)
        self.names, self._seen = set(), set()

    def follow(self, module, name):
        for owner in [module] if name.startswith("_") else MODULES:
            for node in MODULES[owner].body:
                if getattr(node, "name", None) == name and node not in self._seen:
                    self._seen.add(node)
                    self._read(node, owner)

    def _read(self, node, module):
        """Returns whether the node is sure to return."""
        if isinstance(node, list):
            return any(self._read(item, module) for item in node)
        if isinstance(node, ast.If | ast.IfExp):
            self._read(node.test, module)
            holds = self._decide(node.test)
            if holds is not None:
                return self._read(node.body if holds else node.orelse, module)
            return all([self._read(node.body, module), self._read(node.orelse, module)])
        if isinstance(node, ast.BoolOp) and self._decide(node) is False:
            return False
        if isinstance(node, ast.Name):
            self.follow(module, node.id)
        if isinstance(node, ast.Attribute):
            self._note(ast.unparse(node))
        for field, child in ast.iter_fields(node) if isinstance(node, ast.AST) else ():
            if field != "annotation":
                self._read(child, module)
        return isinstance(node, ast.Return)

    def _note(self, text):
        *owners, name = text.split(".")
        owner = owners[-1].lstrip("_")
        if ".__" in text:
            return
        if owner == "trt":
            self.names.add(name)
        elif owners[-2:-1] == ["trt"]:
            self.names.add(f"{owner}.{name}")
        elif owner in CLASSES:
            self.names.add(f"{CLASSES[owner]}.{name}")

    def _decide(self, test):
        """True or False where the release settles it, else None."""
        if isinstance(test, ast.BoolOp):
            decisive = isinstance(test.op, ast.Or)
            parts = [self._decide(value) for value in test.values]
            return decisive if decisive in parts else None if None in parts else not decisive
        text = ast.unparse(test).replace("self._version", "version").replace("machine.version", "version")
        if text in ("spec.rtx", "not spec.rtx"):
            return self.rtx == (text == "spec.rtx")
        if {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)} == {"version"}:
            return eval(text, {"version": self.version})
        return None
