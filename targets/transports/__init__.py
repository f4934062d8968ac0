"""This package runs a kit: here, over ssh, or in Docker."""
