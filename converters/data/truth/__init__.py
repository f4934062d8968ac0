"""This package reads a data set's ground truth, in the model's class ids and each photo's own pixels."""
