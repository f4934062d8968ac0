"""A model may state its task, its number of classes and its keypoints' shape, in its card or its metadata."""

import ast
from collections.abc import Mapping
from typing import NamedTuple

from converters.families.card import ModelCard


class Stated(NamedTuple):
    task: str | None = None
    classes: int | None = None
    keypoints: tuple[int, int] | None = None


def stated_by(metadata: Mapping[str, str], card: ModelCard | None) -> Stated:
    """The keys of the metadata are those of Ultralytics' exporters."""
    card, names = card or ModelCard(), _literal(metadata.get("names", ""))
    keypoints = card.detection.keypoints if card.detection else None
    match _literal(metadata.get("kpt_shape", "")):
        case [int(count), 2 | 3 as values] if count > 0:
            keypoints = keypoints or (count, values)
    classes = len(names) if isinstance(names, list | dict) else len(card.labels)
    return Stated(card.task or metadata.get("task"), classes or None, keypoints)


def _literal(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
