"""This package decides where a graph is quantized, and writes that as Q/DQ nodes or as a cache."""
