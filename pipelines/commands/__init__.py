"""This package has one module for each subcommand, whose docstring is its description in `--help`."""
