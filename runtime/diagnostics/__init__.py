"""Timing a model, and checking the machine that runs it."""
