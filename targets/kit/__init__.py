"""A kit is a folder that builds and checks one engine on any machine that has TensorRT."""
