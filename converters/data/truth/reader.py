"""This module chooses how the ground truth of validation data is read, for a model of some task."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from converters.data.coco_file import read_coco
from converters.data.data_yaml import read_data_yaml
from converters.data.entry import Entry, Listing
from converters.data.truth.class_maps import ClassMaps, find_class_maps
from converters.data.truth.classes import ClassTable, ModelClasses, classes_of_folders
from converters.data.truth.coco import CocoLabels
from converters.data.truth.yolo import YoloLabels
from converters.errors import EngineryError, first_few
from converters.predictor.preprocessing import Size
from converters.settings.precision import Validation

_MOST_BACKGROUND = 0.25
_OWN_LABELS = "So the float model's predictions serve as labels."
_FOLDER_ALONE = "To measure against the float model's own predictions, give the folder of pictures alone."


@dataclass(frozen=True)
class GroundTruth:
    read: Callable[[Entry, Size], Any] | None = None
    """Gives a photo's objects or its class map, or None for a photo that has no labels."""
    folders: dict[str, int] = field(default_factory=dict)
    """For a classifier, the class of each subfolder."""
    sigmas: tuple[float, ...] = ()
    """How far each keypoint may stray, if the data set says."""
    warning: str = ""
    misfit: str = ""
    """Why class folders are not the model's classes. A model of embeddings may be given such folders."""


def ground_truth(
    validation: Validation, listed: Listing, task: str, classes: Callable[[], ModelClasses], points: int
) -> GroundTruth:
    """`points` is how many keypoints the model gives."""
    if validation.masks and task != "semantic":
        cause = f"validation.masks holds class maps, but the model's task is {task}."
        raise EngineryError(cause, "Set `task: semantic`, or remove it.")
    if task == "semantic":
        return _of_pixels(validation, listed, classes)
    if task == "classify" and listed.form == "folders":
        return _of_folders(listed, classes())
    if not listed.description:
        return GroundTruth()
    if not _has_objects(listed):
        return GroundTruth(warning=f"{listed.description.name} has no labels{_where(listed)}. {_OWN_LABELS}")
    if task == "raw":
        return GroundTruth(warning="The outputs are raw, so the data's labels are not used. Set `task`.")
    if task == "classify":
        cause = f"{listed.description} labels objects, but the model gives one class for a whole picture."
        raise EngineryError(cause, f"Give a folder that has a subfolder for each class. {_FOLDER_ALONE}")
    if listed.form == "coco":
        labels = CocoLabels(listed.description, task, classes(), points)
        return GroundTruth(labels, warning=labels.classes.warning)
    stated = read_data_yaml(listed.description)
    if task == "pose" and len(stated.sigmas) not in (0, points):
        cause = f"{listed.description} has {len(stated.sigmas)} `kpt_oks_sigmas`, for {points} keypoints."
        raise EngineryError(cause, "Give one for each of the model's keypoints.")
    table = ClassTable(stated.names, classes(), listed.description)
    warning = " ".join(filter(None, [table.warning, _without_files(listed)]))
    return GroundTruth(
        YoloLabels(task, table, stated.keypoints, points), sigmas=stated.sigmas, warning=warning
    )


def _without_files(listed: Listing) -> str:
    """Labels that were never copied look just like background, and every find there would count as false."""
    lacking, count = sum(not entry.objects for entry in listed.entries), len(listed.entries)
    text = f"{lacking} of the {count} validation pictures have no label file, so they count as background."
    return f"{text} If they are, give each an empty one." * (lacking > _MOST_BACKGROUND * count)


def _has_objects(listed: Listing) -> bool:
    if listed.form == "coco" and listed.description:
        return bool(read_coco(listed.description, with_annotations=False).used)
    return any(entry.objects and entry.objects.stat().st_size for entry in listed.entries)


def _where(listed: Listing) -> str:
    return " in a folder `labels` beside `images`" * (listed.form == "yolo")


def _of_pixels(validation: Validation, listed: Listing, classes: Callable[[], ModelClasses]) -> GroundTruth:
    files = {entry: entry.class_map for entry in listed.entries if entry.class_map}
    if validation.masks:
        files = find_class_maps(validation.masks, listed.entries)
    if not files:
        if listed.description and _has_objects(listed):
            cause = f"{listed.description} labels objects, but the model gives a class for each pixel."
            raise EngineryError(cause, f"Set validation.masks to a folder of class maps. {_FOLDER_ALONE}")
        return GroundTruth()
    is_yaml = listed.form == "yolo" and not validation.masks
    stated, model = read_data_yaml(listed.description) if listed.description and is_yaml else None, classes()
    relabelled, ids = (stated.relabelled, _moved(stated.names, model)) if stated else ({}, None)
    ignore, count = None if validation.ignore == "none" else validation.ignore, len(listed.entries)
    some = f"mIoU counts only the {len(files)} of {count} pictures that have a class map."
    maps = ClassMaps(files, len(model.ids or ()) or None, ignore, relabelled, ids)
    return GroundTruth(maps, warning=some * (len(files) < count))


def _moved(names: dict[int, str], model: ModelClasses) -> dict[int, int] | None:
    """The model's id for each of a data.yaml's, where their names show that the numbers differ.

    A single name is that of the one class besides the background.
    """
    found = model.by_name(names) if len(names) > 1 else {}
    return found if any(own != number for own, number in found.items()) else None


def _of_folders(listed: Listing, model: ModelClasses) -> GroundTruth:
    """Subfolders may as well be cameras or days, so they are classes only where the names say so."""
    folders = sorted({entry.folder for entry in listed.entries})
    found = classes_of_folders(folders, model)
    if not (others := [folder for folder in folders if folder not in found]):
        return GroundTruth(folders=found)
    if 2 * len(found) >= len(folders) or (model.names and listed.has_parts):
        named = first_few(map(repr, others), 4)
        return GroundTruth(misfit=f"The folders {named} of validation.data are no classes: {model}.")
    fix = "" if model.names else " If they are classes, set `labels`."
    return GroundTruth(warning=f"The validation folders are not named like classes. {_OWN_LABELS}{fix}")
