"""Noticing drift, and correcting for it without labels."""
