"""This package runs an engine, compares its outputs, and turns photos into predictions.

Every kit carries the part that checks an engine, which needs only NumPy. Every build's folder carries
the part that predicts, which needs Pillow too. Both keep to Python 3.6, and their modules import each other
by relative names.
"""
