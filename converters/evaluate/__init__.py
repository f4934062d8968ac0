"""This package runs graphs, compares their outputs, and measures their accuracy."""
