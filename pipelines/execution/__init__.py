"""This package runs a plan's steps through Luigi."""
