"""This package gives fixed sizes to tensors whose size depends on the image."""
