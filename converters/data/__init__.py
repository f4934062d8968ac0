"""This package finds calibration and validation data, reads it, and turns it into model input."""
