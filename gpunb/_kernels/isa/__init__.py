"""What PTX instructions do, for many threads at once."""
