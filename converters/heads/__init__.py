"""A head knows one task or one form of outputs. `table` lists the heads."""
