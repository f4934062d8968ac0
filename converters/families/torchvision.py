"""This family is torchvision's classifiers, segmenters and detectors."""

from converters.families.family import Family


class Torchvision(Family):
    name = prefix = "torchvision"
    loader = "converters.families.loaders.torchvision"
    keys = ("weights", "args", "weights_key", "ignore_weights", "allow_pickle", "exporter")
    # A release of torchvision fixes the file that each name stands for, and the start of its SHA-256.
    libraries = ("torch", "torchvision", "onnxscript", "safetensors")
