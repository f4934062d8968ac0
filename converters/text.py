"""Turns the bytes of a file that a person saved into text."""

import math
from pathlib import Path

from converters.errors import EngineryError


def decode_text(data: bytes, name: object, *, stray_bytes: bool = False) -> str:
    """The text in UTF-8, UTF-16 or Windows-1252, the first that fits, without a byte-order mark.

    `name` is what the error calls the file.
    `stray_bytes` is for logs, where a few wrong characters do no harm: any bytes are Latin-1.
    """
    from charset_normalizer import from_bytes  # a rerun with nothing to do should not pay for this import

    encodings = ["utf_8", "utf_16", "cp1252", *["latin_1"] * stray_bytes]
    # The library's own ranking goes by how a text looks, and takes the UTF-8 of "€5" for Windows-1252.
    fitting = from_bytes(data, cp_isolation=encodings, threshold=math.inf, preemptive_behaviour=False)
    if not fitting:
        raise EngineryError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252.", "Save it as UTF-8.")
    return str(min(fitting, key=lambda match: encodings.index(match.encoding)))


def utf8_copy(path: Path, folder: Path) -> Path:
    """For a reader in another environment, which takes nothing else."""
    copy = folder / path.name
    copy.write_bytes(decode_text(path.read_bytes(), path.name).encode())
    return copy
