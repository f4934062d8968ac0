"""This package reads, saves, edits and cuts ONNX graphs, and infers their shapes."""
