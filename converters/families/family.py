"""This module defines the interface that each family implements. It needs the standard library alone."""

from __future__ import annotations

from converters.frontends.frontend import Frontend, StoredSource


class Family(Frontend):
    """A family is a front end for one PyTorch library, whose own loader makes the network."""

    exporter = "converters.pytorch.export"
    suffixes = ()
    loader: str
    """The module that runs in PyTorch's process. Its `load` takes a `Model` and returns a `Loaded`."""
    prefix: str | None = None
    """What stands before the colon in the names of its models."""

    def claims(self, source: StoredSource) -> bool:
        return bool(source.get("name")) and source["name"].partition(":")[0] == self.prefix
