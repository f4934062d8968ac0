"""This module writes a run's files. It writes over nothing but those of an earlier run."""

import json
import os
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, List, Sequence

import numpy as np
from PIL import Image

from converters.errors import EngineryError, first_few

PREDICTIONS = "predictions.json"
_RECORD = ".enginery-run.json"


class Results:
    """This is the output folder. `names` are all that the run writes there, and `inputs` what it reads."""

    def __init__(self, folder: Path, names: Sequence[str], inputs: Sequence[str]) -> None:
        self.folder, self._names = folder, [PREDICTIONS, *names]
        self.skipped: List[Dict[str, str]] = []
        try:
            self._ours = set(json.loads((folder / _RECORD).read_bytes().decode()))
        except (OSError, ValueError, TypeError):
            self._ours = set()
        if folder.exists() and not folder.is_dir():
            raise EngineryError(f"{folder} is a file.", "Give --out a folder.")
        read = {os.path.realpath(path) for path in inputs}
        read |= {os.path.dirname(path) for path in read}  # a video's class maps are a folder
        taken = [name for name in self._names if os.path.lexists(folder / name)]
        for what, names in (
            ("its own input", [name for name in taken if os.path.realpath(folder / name) in read]),
            ("something that no earlier run wrote", [name for name in taken if name not in self._ours]),
        ):
            if names:
                listed = first_few((str(folder / name) for name in names), 3)
                raise EngineryError(f"The run would write over {what}: {listed}.", "Give another --out.")

    @contextmanager
    def predictions(self, ran_on: str) -> Iterator[Callable[[Dict[str, Any]], None]]:
        """Gives a function that adds a picture's entry. They go to the disk at once, so memory stays flat."""
        with self.replacing(_RECORD) as path:
            path.write_bytes(json.dumps(sorted(self._ours.union(self._names))).encode())
        with self.replacing(PREDICTIONS) as path, path.open("w", encoding="ascii") as file:
            file.write(f'{{"format": 1, "ran_on": "{ran_on}", "images": [')
            start = file.tell()

            def add(entry: Dict[str, Any]) -> None:
                file.write(("\n" if file.tell() == start else ",\n") + json.dumps(entry, allow_nan=False))

            yield add
            file.write("\n]" + (f', "skipped": {json.dumps(self.skipped)}' if self.skipped else "") + "}\n")

    @contextmanager
    def replacing(self, name: str) -> Iterator[Path]:
        """Gives a path to write to. A reader finds the old file or the new one, never a part."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".partial-{os.getpid()}{path.suffix}")
        try:
            yield partial
            if partial.exists():
                partial.replace(path)
        finally:
            if partial.exists():
                partial.unlink()

    def save(self, name: str, image: Image.Image) -> None:
        options: Dict[str, Any] = (
            {"quality": 92} if name.lower().endswith((".jpg", ".jpeg", ".webp")) else {"compress_level": 3}
        )
        with self.replacing(name) as path:
            image.save(str(path), **options)

    def save_class_map(self, name: str, classes: np.ndarray, class_count: int) -> None:
        """In 8 bits, or 16 for more than 255 classes. The highest value marks what the model did not see."""
        mode, dtype = ("L", "u1") if max(class_count, classes.max() + 1) <= 255 else ("I;16", "<u2")
        self.save(name, Image.frombytes(mode, classes.shape[::-1], classes.astype(dtype).tobytes()))
