"""This package writes non-maximum suppression (NMS) as ONNX nodes, and in NumPy to check them."""
