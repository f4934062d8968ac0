"""This package writes the configurations of the programs that serve an engine."""
