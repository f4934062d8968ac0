"""Each module here finds one kind of blocker."""
