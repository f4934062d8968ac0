"""This package holds the known boards, releases and TensorRT versions as data. It imports no ML library."""
