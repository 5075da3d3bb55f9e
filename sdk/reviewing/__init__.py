"""Calibrating from yes-or-no answers on single boxes, for footage that has no labels."""
