"""This package holds the number formats, and writes each into a graph or a cache."""
