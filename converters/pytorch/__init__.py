"""This package is the front end for PyTorch. PyTorch itself is imported only in a child process."""
