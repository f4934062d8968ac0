"""This package changes a graph's constants so that it loses less when it is quantized."""
