"""This package tries candidate plans until one meets the accuracy budget."""
