"""This package has the table of front ends, and the code that they share."""
