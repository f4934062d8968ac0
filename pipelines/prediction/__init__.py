"""This package runs a build on photos: on this machine's GPU, on its target's, or as its simulation."""
