"""The magics and the cell hooks."""
