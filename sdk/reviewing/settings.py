"""Defaults that both the Python calls and `--help` state. Nothing is imported, so that help stays quick."""

QUESTIONS = 200
FRAMES = 400
PRELABELLED_FRAMES = 50
