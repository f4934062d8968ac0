"""This package lays out out/ and says what happened."""
