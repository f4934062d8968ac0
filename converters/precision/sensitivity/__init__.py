"""This package predicts what rounding each tensor does to a model's outputs, from one backward pass."""
