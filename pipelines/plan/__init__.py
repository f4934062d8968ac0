"""This package turns configs into steps with cache keys, before anything has run."""
