"""This package holds non-maximum suppression: as one node, in plain operators, and in NumPy."""
