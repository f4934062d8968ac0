"""This package writes and checks locked, reproducible archives."""
