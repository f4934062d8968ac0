"""This package rewrites a clean graph in the operators, opset and types that one TensorRT release has."""
