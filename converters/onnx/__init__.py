"""This package is the front end for models that are ONNX already."""
