"""Runs one launch, a batch of whole blocks at a time, and watches it for faults.

A *lane* is a thread's index in the current batch. Lists of lanes are always sorted.
"""
