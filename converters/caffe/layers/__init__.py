"""This package writes Caffe's layers as ONNX nodes, one family a file."""
