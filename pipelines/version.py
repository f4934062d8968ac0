"""This module has the release number alone, so that reading it imports nothing."""

VERSION = "0.1.0"
