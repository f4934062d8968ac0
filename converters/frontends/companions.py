"""This module finds the files that lie with a model's file."""

import difflib
from collections.abc import Sequence
from pathlib import Path


def files_within(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    inside = ((file, file.relative_to(path).parts) for file in sorted(path.rglob("*")))
    return [file for file, parts in inside if not any(p.startswith(".") or p == "__pycache__" for p in parts)]


def files_beside(file: Path, *endings: str) -> list[Path]:
    return sorted(each for each in file.parent.iterdir() if each.name.endswith(endings) and each.is_file())


def nearest_in_name(file: Path, candidates: Sequence[Path]) -> Path | None:
    likeness = {each: difflib.SequenceMatcher(None, file.stem, each.stem).ratio() for each in candidates}
    return max(candidates, key=likeness.__getitem__, default=None)
