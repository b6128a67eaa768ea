"""Plumbing that every package may use: faults, interrupts, patches, the ticker, forks and the shell."""
