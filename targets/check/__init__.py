"""This package finds what would stop a TensorRT release from building a graph, without running it."""
