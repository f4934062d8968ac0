"""This package makes a graph take any number of images, each with a result of its own."""
