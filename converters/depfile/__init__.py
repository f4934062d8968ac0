"""Records what an export's code really reads, as a compiler's depfile does."""
