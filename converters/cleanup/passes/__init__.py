"""This package holds the passes that need no folder. `converters.cleanup.stage` lists all in order."""
