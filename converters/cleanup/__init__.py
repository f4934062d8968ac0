"""This package holds the graph repairs that every target needs."""
