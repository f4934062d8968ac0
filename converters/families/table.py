"""This table lists the families. The scheduler reads it, so they need the standard library alone."""

from converters.families.family import Family
from converters.families.hub import HuggingFace
from converters.families.timm import Timm
from converters.families.torchvision import Torchvision
from converters.families.transformers import Transformers
from converters.families.ultralytics.family import Ultralytics

FAMILIES: tuple[Family, ...] = (
    # Of two that claim a source, the earlier has it.
    Timm(),
    Transformers(),
    HuggingFace(),
    Ultralytics(),
    Torchvision(),
)
