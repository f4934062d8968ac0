"""This module names the usual ways in which a model's file is not the file that its owner thinks it is.

Exporters import this file in other people's environments, so it keeps to Python 3.6 and the standard library.
"""

import re
import zipfile
from pathlib import Path

from converters.errors import EngineryError, suggest

_FETCH_AGAIN = "Download or copy it again, and compare its size with the original's."


def check_file(path: Path, key: str = "source.path") -> None:
    """Refuses a file that is missing, empty, a pointer to the real one, a web page or a cut-off archive."""
    if not path.is_file():
        raise _not_a_file(path, key)
    with path.open("rb") as file:
        head = file.read(512)
    if not head:
        raise EngineryError(f"{key}: '{path.name}' is empty.", _FETCH_AGAIN)
    if head.startswith((b"version https://git-lfs", b"version https://hawser")):
        size = re.search(rb"^size (\d+)", head, re.MULTILINE)
        real = f" of {int(size.group(1)):,} bytes" if size else ""
        raise EngineryError(
            f"{key}: '{path.name}' is a Git LFS pointer, not the file{real} that it stands for.",
            "Run `git lfs install` and `git lfs pull` in its repository.",
        )
    if head.startswith((b"/annex/objects/", b".git/annex/objects/")):
        raise EngineryError(f"{key}: '{path.name}' is a git-annex pointer.", "Run `git annex get` on it.")
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise EngineryError(
            f"{key}: '{path.name}' is a web page, not a model.",
            "The download saved the page that shows the file. Use the link to the raw file.",
        )
    if head.startswith(b"PK\x03\x04") and not zipfile.is_zipfile(str(path)):
        raise truncated(path, "the archive has no table of contents at its end")


def truncated(path: Path, reason: str) -> EngineryError:
    size = path.stat().st_size
    return EngineryError(f"'{path.name}' is truncated at {size:,} bytes: {reason}.", _FETCH_AGAIN)


def _not_a_file(path: Path, key: str) -> EngineryError:
    if path.is_dir():
        return EngineryError(f"{key}: '{path}' is a folder, where a file is needed.", "Name the file in it.")
    beside = sorted(entry.name for entry in path.parent.iterdir()) if path.parent.is_dir() else []
    fix = suggest(path.name, beside) if beside else "Paths are relative to the config file."
    return EngineryError(f"{key}: '{path}' does not exist.", fix)
