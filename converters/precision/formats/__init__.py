"""This package describes each number format that a model can be quantized to."""
