"""Exports whose prompts can change on the device."""
