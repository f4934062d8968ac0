"""These functions tell when a detector or a segmenter finds next to nothing of its labelled data, and why."""

from collections import Counter
from collections.abc import Sequence

from converters.data.dataset import Sample
from converters.evaluate.metrics.similarity import Objects, of_boxes
from converters.evaluate.metrics.tally import Tally
from converters.evaluate.reference import Reference

_MARGIN = 0.02
_FEWEST_OBJECTS = 10
_MOST_PHOTOS = 128
_SAME_PLACE = 0.5


def near_nothing(name: str, tally: Tally) -> bool:
    """For mIoU, nothing is what a model gets that gives every pixel the commonest class."""
    labelled = [own.support for own in tally.by_class().values() if own.support]
    if sum(labelled) < _FEWEST_OBJECTS:
        return False
    nothing = max(labelled) / sum(labelled) / len(labelled) if name == "miou" else 0
    return (tally.value() or 0) < nothing + _MARGIN and nothing < 1


def what_it_finds(reference: Reference, samples: Sequence[Sample]) -> str:
    """Sets its clear detections against the labelled boxes, whatever their classes. Empty for other tasks."""
    pairs: Counter[tuple[int, int]] = Counter()
    count = 0
    for judged in filter(None, map(reference.judged, samples[:_MOST_PHOTOS])):
        if "objects" not in judged.source.shown:
            return ""
        found, wanted = Objects.listed(judged.source.shown["objects"]), Objects.listed(judged.truth)
        count += len(found.classes)
        for number, overlaps in zip(found.classes.tolist(), of_boxes(found, wanted), strict=True):
            if (overlaps * ~wanted.crowd).max(initial=0) >= _SAME_PLACE:
                pairs[int(wanted.classes[overlaps.argmax()]), number] += 1
    if not count:
        return "It finds no clear object at all, as with a wrong `mean` or `std`."
    if 4 * pairs.total() < count:
        return f"Only {pairs.total()} of its {count} clear boxes are where an object is labelled."
    others = Counter({pair: times for pair, times in pairs.items() if pair[0] != pair[1]})
    if 2 * others.total() < pairs.total():
        return "Its boxes and classes are right, but not their masks, keypoints or angles."
    moved = ", ".join(f"label {label} is its class {given}" for (label, given), _ in others.most_common(3))
    return f"Its boxes are right, but the labels number the classes differently ({moved})."
