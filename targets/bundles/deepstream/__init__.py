"""This package writes the DeepStream bundle."""
