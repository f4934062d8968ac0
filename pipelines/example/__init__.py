"""This package is the example that a run with no config builds: a small classifier of drawn shapes."""
