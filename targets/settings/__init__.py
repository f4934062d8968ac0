"""This package holds a target's settings, by the stage that reads them. It imports no ML library."""
