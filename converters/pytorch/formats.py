"""This module tells PyTorch's kinds of file apart by content, since all of them are often called .pt."""

import zipfile
from pathlib import Path
from typing import Literal


def file_format(path: Path) -> Literal["program", "script", "pickle"]:
    """`program` is torch.export's and `script` is TorchScript. All else is read as a checkpoint."""
    if not zipfile.is_zipfile(path):
        return "pickle"
    with zipfile.ZipFile(path) as archive:
        names = {name.rsplit("/", 1)[-1] for name in archive.namelist()}
    if names & {"archive_format", "serialized_exported_program.json"}:
        return "program"
    return "script" if "constants.pkl" in names else "pickle"
