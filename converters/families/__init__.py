"""A family is a library whose models say what they are. `table` lists the families."""
