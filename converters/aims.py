"""These are the bounds that the search aims for, and that a verdict holds a build to."""

USUAL_AIM = 0.99
"""The share of the float model's metric to retain, by MLPerf's rule."""

HARDLY_FASTER = 0.95
"""An estimated latency above this share of FP16's is no gain."""
