"""Prompts that change on the device."""
