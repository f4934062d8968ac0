"""This package reads and checks the YAML config."""
