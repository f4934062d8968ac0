"""This package compares a run with the ones before it."""
