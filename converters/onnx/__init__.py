"""The front end for models that are ONNX already."""
