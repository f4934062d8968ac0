"""This package records what an export's code really reads, as a compiler's depfile does."""
