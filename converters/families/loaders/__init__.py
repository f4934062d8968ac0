"""Each family loads its networks here, in PyTorch's process. These modules keep to Python 3.8."""
