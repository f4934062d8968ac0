"""This package gathers activation statistics, plans precisions from them, and applies the plans."""
