"""This package is the front end for TensorFlow and Keras."""
