"""This module loads a checkpoint with the user's own Ultralytics, and sets it up as `predict` does."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any, Callable, Iterator

import torch

from converters.errors import EngineryError
from converters.families.ultralytics.allow_list import load_layers
from converters.families.ultralytics.checkpoint import read_checkpoint
from converters.families.ultralytics.statement import Statement, card_of, labels_of
from converters.frontends.extras import require_extra
from converters.pytorch.calling import named_tensors
from converters.pytorch.messages import Loaded, Model
from converters.pytorch.unpickling import load_file

_REACHES_OUT = ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname")
_SIZE_ARITHMETIC = r"ultralytics\.(nn\.modules\.(head|transformer|utils)|(yolo\.)?utils\.tal)$"
"""These modules compare sizes in Python. The export is checked at each end of every axis that varies."""


def load(model: Model) -> Loaded:
    require_extra("ultralytics", "ultralytics", "onnx")
    path = Path(model.path or "")
    checkpoint = read_checkpoint(path, model.weights_key)
    with _offline():
        importlib.import_module("ultralytics.nn.tasks")
        entries = _entries(path, model.allow_pickle)
        network = (entries[checkpoint.entry] if checkpoint.entry else entries).float().eval()
        network.requires_grad_(False)
        _choose_head(network, model.args.get("end2end"))
        network.fuse(verbose=False)
    network.forward = _forward(network, checkpoint.stated.task == "segment")
    if checkpoint.is_plain:
        card = card_of(checkpoint.stated, None)
    else:
        card = _observed_card(network, checkpoint.stated)
    notes = []
    if not card.get("task"):
        notes.append(f"No head reads the outputs of a {type(network.model[-1]).__name__}, so they stay raw.")
    if isinstance(entries, dict) and entries.get("modelopt"):
        notes.append("The ranges from quantization-aware training are not used. INT8 is calibrated anew.")
    return Loaded(network, notes, card)


@contextlib.contextmanager
def _offline() -> Iterator[None]:
    """Ultralytics' import looks for the internet and writes its settings, and it installs what it misses."""

    def refuse_network(event: str, _: Any) -> None:
        if event in _REACHES_OUT:  # for the releases that know no YOLO_OFFLINE
            raise OSError("Enginery exports with no network.")

    sys.addaudithook(refuse_network)
    with tempfile.TemporaryDirectory(prefix="enginery-") as folder:
        os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
        os.environ.update(YOLO_CONFIG_DIR=folder, MPLCONFIGDIR=folder, PIP_NO_INDEX="1")
        yield


def _entries(path: Path, trusted: bool) -> Any:
    try:
        return load_layers(path)
    except EngineryError:
        if not trusted:
            raise
    sys.path.append(str(path.parent))
    return load_file(path, "source.path", allow_pickle=True)


def _choose_head(network: Any, end2end: bool | None) -> None:
    """Which of two heads `predict` runs has changed between releases, so the predictor itself is asked."""
    head = network.model[-1]
    has_one_to_one = getattr(head, "one2one_cv2", None) is not None
    if end2end is None:
        if has_one_to_one and head.cv2 is not None:
            from ultralytics.engine.predictor import BasePredictor

            predictor = BasePredictor(overrides={"device": "cpu", "mode": "predict", "save": False})
            predictor.setup_model(network, verbose=False)
            network.model = predictor.model.model.model
        return
    if has_one_to_one and head.cv2 is not None:
        with contextlib.suppress(AttributeError):
            head.end2end = end2end
    if bool(getattr(head, "end2end", False)) != end2end:
        raise EngineryError(
            f"source.args.end2end is {str(end2end).lower()}, but this checkpoint has no such head to choose.",
            "Remove the key.",
        )


def _forward(network: Any, has_masks: bool) -> Callable[[Any], dict[str, Any]]:
    """An exporter sees the head's export mode. The results that check the export are those of `predict`."""
    head, own = network.model[-1], network.forward
    head.format = "onnx"

    def forward(images: Any) -> dict[str, Any]:
        head.export = torch.jit.is_tracing() or type(images) is not torch.Tensor
        head.shape = head.shapes = None  # for which it has kept the anchors
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=_SIZE_ARITHMETIC)
            table, *others = (tensor for _, tensor in named_tensors(own(images)))
        if not has_masks:
            return {"output0": table}
        if not head.export:  # then the prototypes are among what the loss needs
            others = [each for each in others if each.dim() == 4 and each.shape[1] == head.nm]
        return {"output0": table, "output1": others[0]}

    return forward


def _observed_card(network: Any, stated: Statement) -> dict[str, Any]:
    from ultralytics.nn.autobackend import check_class_names

    head = network.model[-1]
    finished = hasattr(head, "postprocess") if stated.is_detr else bool(getattr(head, "end2end", False))
    labels = stated.labels and labels_of(check_class_names(list(stated.labels)))
    assert stated.size
    with torch.no_grad():
        outputs = network(torch.zeros(1, stated.channels, *stated.size)).values()
    return card_of(stated._replace(finished=finished, labels=labels), [each.shape[1:] for each in outputs])
