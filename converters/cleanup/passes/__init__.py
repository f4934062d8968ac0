"""Each module here is one cleanup pass. `converters.cleanup.stage` lists them in order."""
