"""This module says which of the predictor's modules a copy of it needs."""

import re
from collections.abc import Iterable
from pathlib import Path

from converters import predictor

PREDICTOR = Path(predictor.__file__).parent

_IMPORT = re.compile(r"^ *from (converters\.predictor|)\.(\w+) import", re.MULTILINE)


def with_imports(first: Iterable[Path]) -> list[Path]:
    """These modules, with all that they import from beside them and from the predictor."""
    modules = [*first, PREDICTOR / "__init__.py"]
    for module in modules:
        for package, name in _IMPORT.findall(module.read_text(encoding="utf-8")):
            if (imported := (PREDICTOR if package else module.parent) / f"{name}.py") not in modules:
                modules.append(imported)
    return sorted(modules)
