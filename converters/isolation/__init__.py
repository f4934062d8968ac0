"""This package runs a function in another interpreter."""
