"""This package gathers activation statistics, and turns them into ranges."""
