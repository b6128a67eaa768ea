"""Answers: how full, what came back, what is wrong."""
