"""This module settles the labels of a build's manifest."""

from pathlib import Path
from typing import Any

from converters.errors import EngineryError
from pipelines.plan.steps import Build


def class_names(build: Build, interface: dict[str, Any], prepared: dict[str, Any]) -> dict[str, Any]:
    """The manifest's `labels`, by class id. Those that do not fit give way to a `labels_problem`."""
    if not build.labels:
        return {"labels": (interface.get("card") or {}).get("labels", [])}
    from targets.bundles.labels import by_class_id, read_labels

    given = Path(build.labels) if isinstance(build.labels, str) else build.labels
    try:
        labels, nms = list(read_labels(given)), prepared.get("nms") or {}
        if count := prepared.get("class_count") or _class_count(interface):
            labels = by_class_id(labels, count, nms.get("class_offset", 0), nms.get("background_class"))
    except EngineryError as error:
        # A manifest holds no path.
        cause = error.cause.replace(str(given), given.name) if isinstance(given, Path) else error.cause
        return {"labels": [], "labels_problem": f"{cause} {error.fix}"}
    return {"labels": labels}


def _class_count(interface: dict[str, Any]) -> int | None:
    for output in interface["outputs"]:
        if interface["meanings"].get(output["name"]) in ("probabilities", "logits", "class_scores"):
            size = next((dim for dim in output["shape"][1:] if dim != 1), 1)
            return size if isinstance(size, int) else None
    return None
