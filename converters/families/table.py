"""This table lists the families. The scheduler reads it, so they need the standard library alone."""

from converters.families.family import Family

FAMILIES: tuple[Family, ...] = (
    # Of two that claim a source, the earlier has it.
)
