"""A recording as a value, its file format, and what else it can be read from and written as."""
