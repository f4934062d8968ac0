"""This module reads what a build's folder says of its model and its engine."""

import json
from pathlib import Path
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple

from converters.errors import EngineryError

from .outputs import DETECTION_OUTPUTS
from .preprocessing import Preprocessing

ENGINE = "model.engine"
_KIT_RESULT = "kit/result"
_BUILD_AGAIN = "Run `enginery build` again."
_USUAL_BATCH = 8

_MOST_CLASS_SCORES = 1 << 22


class Feed(NamedTuple):
    """A feed is the model's input, at the sizes that one predictor uses."""

    name: str
    dtype: str
    channels_first: bool
    shape: Tuple[int, ...]
    """That of one sample."""
    fewest: int
    """The smallest batch that the model takes. A shorter one is filled up."""
    batch: int
    preprocessing: Preprocessing

    @property
    def channels(self) -> int:
        return self.shape[0 if self.channels_first else 2]


class Engine(NamedTuple):
    path: Path
    tensorrt: Optional[str] = None
    """The version that built it, if that is known."""
    device: Optional[Dict[str, Any]] = None
    """The GPU on which it was built, with `name` and `compute_capability`."""


class BuildFolder:
    def __init__(self, path: Any) -> None:
        self.path = Path(path)
        self.manifest = _manifest(self.path)
        self.interface = self.manifest["interface"]
        self.labels: List[str] = self.manifest.get("labels", [])
        self.meanings: Dict[str, str] = _meanings(self.interface)

    def setting(self, *keys: str) -> Any:
        """One of the manifest's settings, by its stage and its keys, or None."""
        return _found(self.manifest, "settings", *keys)

    def fact(self, *keys: str) -> Any:
        return _found(self.manifest, "facts", *keys)

    @property
    def dla(self) -> Optional[int]:
        return self.setting("prepare", "options", "dla")

    @property
    def wanted(self) -> List[str]:
        """The outputs that a prediction is made of. Where none has a meaning, it holds them all."""
        outputs = self.interface["outputs"]
        if "class_map" in self.meanings.values():
            outputs = [output for output in outputs if not self._is_too_many_scores(output)]
        return [output["name"] for output in outputs]

    def _is_too_many_scores(self, output: Dict[str, Any]) -> bool:
        """Beside a class map, scores only smooth its borders, which is not worth a long copy from the GPU."""
        values = 1.0
        for side in output["shape"][1:]:
            values *= side if isinstance(side, int) else float("inf")
        return self.meanings.get(output["name"]) == "class_scores" and values > _MOST_CLASS_SCORES

    @property
    def plugin_files(self) -> List[str]:
        return [name for name in self.manifest["files"] if name.startswith(("plugins/", "kit/plugins/"))]

    @property
    def plugins(self) -> List[str]:
        """The user's libraries: those that the target's machine has, and those that came with the build."""
        own = (str(self.path.absolute() / name) for name in self.plugin_files)
        return [*(self.setting("kit", "builder", "plugins") or ()), *own]

    def feed(self, batch: Optional[int] = None, size: Optional[Sequence[int]] = None) -> Feed:
        """`size` is a height and a width. Unless it is given, they are those that the engine is tuned for."""
        spec = self._picture_input()
        first = spec["layout"] == "nchw"
        spans = [self._span(dim) for dim in spec["shape"]]
        shape = [usual for _, usual, _ in spans]
        for axis, side in zip((2, 3) if first else (1, 2), size or ()):
            shape[axis] = _within(spans[axis], side, "height" if axis == 1 + first else "width")
        fewest, usual, most = spans[0]
        if not all(self._has_batch_axis(output) for output in self.interface["outputs"]):
            usual = most = fewest
        batch = _within(
            (1, usual, most), max(usual, min(most, _USUAL_BATCH)) if batch is None else batch, "batch"
        )
        preprocessing = Preprocessing.of(spec["preprocess"])
        return Feed(spec["name"], spec["dtype"], first, tuple(shape[1:]), fewest, batch, preprocessing)

    def engine(self) -> Engine:
        """The build's own, or the one that its kit has built since."""
        if (self.path / ENGINE).is_file():
            built = _found(_json(self.path / "measurements.json"), "steps", "engine", "build") or {}
            version = built.get("tensorrt") or self.fact("engine", "engine", "tensorrt")
            return Engine(self.path / ENGINE, version, built.get("device"))
        result = self.path / _KIT_RESULT
        again = f"Run `python3 build.py` in {self.path / 'kit'}, on the target's machine."
        if not (result / ENGINE).is_file():
            is_kit = self.manifest["status"] == "kit"
            raise EngineryError(f"{self.path} holds no engine{' yet' * is_kit}.", again if is_kit else "")
        built, check = _json(result / "engine.json"), _json(result / "check.json")
        if built.get("identity") != self.fact("kit", "engine_identity"):
            raise EngineryError(f"The engine in {result} was not built by the kit that is there now.", again)
        if check.get("status") not in ("passed", "not_run"):
            raise EngineryError(
                f"The engine in {result} did not pass its check: {check.get('detail', 'it did not finish')}.",
                f"Don't deploy it. To see what it gives, name it: --engine {result / ENGINE}",
            )
        return Engine(result / ENGINE, built.get("tensorrt"), built.get("device"))

    def _picture_input(self) -> Dict[str, Any]:
        inputs = self.interface["inputs"]
        if len(inputs) != 1 or not inputs[0].get("layout") or len(inputs[0]["shape"]) != 4:
            shown = ", ".join("'{name}' {shape}".format(**spec) for spec in inputs)
            cause = f"A predictor feeds one picture, but this model takes {shown}."
            raise EngineryError(cause, "If its one input is a picture, give it a `layout` in the config.")
        if not inputs[0].get("preprocess"):
            raise EngineryError(
                f"The build in {self.path} does not say how a picture becomes its input.",
                "Give the model `preprocess`, with the mean and std of its training, and build it again.",
            )
        return inputs[0]

    def _span(self, dim: Any) -> Tuple[int, int, int]:
        """An axis's smallest, tuned and largest size. The DLA takes only the largest."""
        if isinstance(dim, int):
            return dim, dim, dim
        span = self.interface["axes"][dim]
        return (span["min"], span["opt"], span["max"]) if self.dla is None else (span["max"],) * 3

    def _has_batch_axis(self, output: Dict[str, Any]) -> bool:
        return output["shape"][:1] == self.interface["inputs"][0]["shape"][:1]


def _within(span: Tuple[int, int, int], size: int, what: str) -> int:
    if not span[0] <= size <= span[2]:
        sizes = span[0] if span[0] == span[2] else f"{span[0]} to {span[2]}"
        raise EngineryError(
            f"This build takes a {what} of {sizes}, not {size}.", "Ask for one that it takes."
        )
    return size


def _manifest(folder: Path) -> Dict[str, Any]:
    manifest = _json(folder / "manifest.json")
    if not {"interface", "status", "files"} <= manifest.keys():
        builds = sorted(
            str(path.parent) for depth in (1, 2) for path in folder.glob("*/" * depth + "manifest.json")
        )
        problem = "is damaged" if (folder / "manifest.json").exists() else "is missing"
        fix = (
            f"Name one of {', '.join(builds[:8])}."
            if builds
            else "Name a folder such as out/MODEL/TARGET-fp16."
        )
        raise EngineryError(f"{folder} is not a build's folder: its manifest.json {problem}.", fix)
    if manifest.get("format", 1) > 1:
        raise EngineryError(f"{folder} was written by a later Enginery.", "Upgrade Enginery.")
    if not manifest["interface"]:
        cause = f"The build in {folder} stopped before it had a graph for its target."
        raise EngineryError(cause, _BUILD_AGAIN)
    return manifest


def _meanings(interface: Dict[str, Any]) -> Dict[str, str]:
    """A manifest from before there were meanings still shows a detector or a classifier by its outputs."""
    outputs = interface["outputs"]
    if interface.get("meanings"):
        return interface["meanings"]
    if set(DETECTION_OUTPUTS) <= {output["name"] for output in outputs}:
        return dict(zip(DETECTION_OUTPUTS, ("boxes", "scores", "classes", "count")))
    wide = [dim for dim in outputs[0]["shape"][1:] if dim != 1]
    if "meanings" not in interface and len(outputs) == len(wide) == 1 and "float" in outputs[0]["dtype"]:
        return {outputs[0]["name"]: "logits_or_probabilities"}
    return {}


def _found(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _json(path: Path) -> Dict[str, Any]:
    try:
        value = json.loads(path.read_bytes().decode())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}
