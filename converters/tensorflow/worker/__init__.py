"""This part of the front end runs in TensorFlow's process.

That process may be `source.python`, so these modules keep to Python 3.7 and import only what tf2onnx needs.
"""
