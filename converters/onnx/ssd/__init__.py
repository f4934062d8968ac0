"""This package runs and cuts an SSD that tf2onnx has already converted. It needs no TensorFlow."""
