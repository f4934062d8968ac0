"""This module reads what a checkpoint states from its pickle's plain data, with no PyTorch.

It imports and calls nothing that the file names. It keeps to Python 3.8 and the standard library.
"""

from __future__ import annotations

import math
import pickle
import struct
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from converters.errors import EngineryError
from converters.families.ultralytics.statement import Statement, labels_of, pair_of
from converters.frontends.files import check_file

_PLAIN_HEADS = {
    "Detect": "detect",
    "Segment": "segment",
    "Pose": "pose",
    "OBB": "obb",
    "Classify": "classify",
}
_DEFAULT_SIZE = (640, 640)
_LEAST_STRIDE = 32
_CODES = {"FloatStorage": "f", "HalfStorage": "e", "DoubleStorage": "d", "LongStorage": "q"}
_FILTERS = ("nearest", "bilinear", "bicubic", "lanczos")


class Checkpoint(NamedTuple):
    entry: str
    """The key under which it holds the network."""
    stated: Statement
    is_plain: bool
    """Whether its outputs' form and its classes' names are known without asking Ultralytics."""


class Inert(dict):
    """This stands for an object of any class, or for any function's result. Its items are the attributes."""

    module = name = ""
    arguments: tuple[Any, ...] = ()

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.arguments = arguments

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.update(state)

    def __call__(self, *arguments: Any) -> Inert:
        """dill looks a class up with a function, and calls the result."""
        return Inert(*arguments)

    def extend(self, _: Any) -> None:
        """Pickle fills a subclass of list with this."""


def inert_class(module: str, name: str) -> type:
    return type("Inert", (Inert,), {"module": module, "name": name})


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return inert_class(module, name)

    def persistent_load(self, storage: Any) -> Any:
        return storage


def read_checkpoint(path: Path, key: str | None = None) -> Checkpoint:
    """`key` is the entry that holds the network. Like Ultralytics, it prefers the averaged weights."""
    check_file(path)
    try:
        with zipfile.ZipFile(path) as archive:
            folder = archive.namelist()[0].partition("/")[0]
            with archive.open(f"{folder}/data.pkl") as file:
                entries = _PlainUnpickler(file).load()
            return _Reader(path, archive, folder).read(entries, key)
    except EngineryError:
        raise
    except Exception as error:  # damaged data can make a pickle raise anything
        raise EngineryError(
            f"'{path.name}' cannot be read as an Ultralytics checkpoint ({type(error).__name__}: {error}).",
            "Name the best.pt or last.pt that training wrote. A damaged one must be copied again.",
        ) from error


class _Reader(NamedTuple):
    path: Path
    archive: zipfile.ZipFile
    folder: str

    def read(self, entries: Any, key: str | None) -> Checkpoint:
        entry, network = self._network(entries, key)
        head = list(network["_modules"]["model"]["_modules"].values())[-1]
        arguments = {**_mapping(network.get("args")), **_mapping(entries.get("train_args"))}
        stride = int(max([_LEAST_STRIDE, *self._numbers(network.get("stride"))]))
        height, width = (
            -(-side // stride) * stride for side in pair_of(arguments.get("imgsz")) or _DEFAULT_SIZE
        )
        labels = labels_of(network.get("names"))
        task = next((task for name, task in _PLAIN_HEADS.items() if name in head.name), None)
        classes = _mapping(head["_modules"].get("linear")).get("out_features", head.get("nc"))
        stated = Statement(
            task="detect" if "RTDETR" in head.name else "semantic" if "Semantic" in head.name else task,
            labels=labels if classes in (None, len(labels)) else (),
            size=(height, width),
            stride=stride,
            channels=_first_convolution(network).get("in_channels", 3),
            keypoints=pair_of(head.get("kpt_shape")),
            is_detr="RTDETR" in head.name,
            transforms=self._transforms(_mapping(network.get("transforms")).get("transforms", ())),
        )
        has_two_heads = any(name.startswith("one2one") for name in head["_modules"])
        has_synsets = "".join(labels[:1]).startswith("n0")  # for which Ultralytics has a table of names
        is_stock = head.name in _PLAIN_HEADS and head.module.startswith("ultralytics.nn.modules")
        return Checkpoint(entry, stated, is_stock and not (has_two_heads or has_synsets))

    def _network(self, entries: Any, key: str | None) -> tuple[str, Inert]:
        """An entry of "" is the file's whole content."""
        is_network = isinstance(entries, Inert) and "_modules" in entries
        held = {"": entries} if is_network else _mapping(entries)
        networks = {
            name: each for name, each in held.items() if isinstance(each, Inert) and "_modules" in each
        }
        if key and key not in networks:
            cause = f"source.weights_key: '{self.path.name}' has no network under '{key}'."
            raise EngineryError(cause, f"Remove the key, or give one of: {', '.join(map(str, networks))}.")
        entry = key or next((name for name in ("ema", "model", "") if name in networks), None)
        if entry is not None and networks[entry].module == "models.yolo":
            raise EngineryError(
                f"'{self.path.name}' was trained with the YOLOv5 repository or a fork of it, and only that "
                "code can load it.",
                f"In that repository run `python export.py --weights {self.path.name} --include onnx`, and "
                "name the .onnx file here.",
            )
        if entry is None or "yaml" not in networks[entry]:
            raise EngineryError(
                f"'{self.path.name}' does not hold an Ultralytics network under `ema` or `model`.",
                "For a network of your own, give `inputs` and, if you trust the file, source.allow_pickle.",
            )
        return entry, networks[entry]

    def _transforms(self, steps: Any) -> dict[str, Any]:
        """The keys of `preprocess` for the transforms with which a classifier was validated."""
        keys: dict[str, Any] = {}
        resized = None
        for step in steps:
            if step.name == "Resize":
                resized = pair_of(step["size"])
                named = "".join(map(str, getattr(step.get("interpolation"), "arguments", ())[-1:])).lower()
                keys.update({"filter": named} if named in _FILTERS else {})
            elif step.name == "CenterCrop" and not resized:  # Ultralytics' own, which resizes with OpenCV
                keys["antialias"] = False
            elif step.name == "CenterCrop" and resized and (kept := pair_of(step["size"])):
                keys["crop_ratio"] = min(kept[0] / resized[0], 1.0)
            elif step.name == "Normalize":
                for name in ("mean", "std"):
                    values = [round(255 * each, 3) for each in self._numbers(step[name])]
                    keys[name] = values[:1] if len(set(values)) == 1 else values
        return keys

    def _numbers(self, value: Any) -> list[float]:
        """Those of a small tensor, or of a sequence."""
        if not isinstance(value, Inert):
            return [float(each) for each in value or ()]
        (_, kind, name, *_), offset, shape = value.arguments[:3]
        code = _CODES[kind.name]
        data = self.archive.read(f"{self.folder}/data/{name}")
        return list(struct.unpack_from(f"<{math.prod(shape)}{code}", data, offset * struct.calcsize(code)))


def _first_convolution(layer: Inert) -> dict[str, Any]:
    """Empty where the network first rearranges the picture, so that the channels are not the picture's."""
    while layer["_modules"] and layer.name != "Focus":
        layer = next(iter(layer["_modules"].values()))
    return layer if layer.name == "Conv2d" else {}


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
