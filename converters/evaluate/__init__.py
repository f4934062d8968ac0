"""This package runs graphs on the CPU, compares them, and measures their accuracy."""
