"""This package runs an engine and compares outputs. Every kit carries a copy of it.

It keeps to Python 3.6 and NumPy, and its modules import each other by relative names.
"""
