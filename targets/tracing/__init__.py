"""This package works out the types, shapes and small values of a graph at given input sizes."""
