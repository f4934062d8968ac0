"""This package finds the cause and the fix in the log of a failed build."""
