"""Calibration and validation data: finding it, reading it, and turning it into model input."""
