"""This package finds the nodes that FP16 would break, and casts the others to it."""
