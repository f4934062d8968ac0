"""A model card holds what a model states of itself. Nothing in it is a guess."""

from converters.records import Record
from converters.settings.cleanup import Detection, Task
from converters.settings.preprocess import Preprocess


class ModelCard(Record):
    """`enginery init` writes the card into the config. In a build, it stands in for keys that are missing."""

    commit: str | None = None
    """The commit of the hub's repo that it was read from."""
    task: Task | None = None
    input: str = "images"
    """The name of the input that takes the picture."""
    shape: tuple[int, int, int] | None = None
    """The channels, height and width that it was trained for."""
    stride: int = 1
    """Any height and width must be a multiple of this."""
    preprocess: Preprocess | None = None
    labels: tuple[str, ...] = ()
    """A name for each class id, from 0 on."""
    detection: Detection | None = None
    """Its head, with the thresholds of its own library."""
    outputs: tuple[str, ...] = ()
    """The tensors that this head reads, if the graph goes on to an NMS of its own which the head replaces."""
