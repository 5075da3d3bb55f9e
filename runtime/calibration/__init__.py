"""Calibrators: their file, their tables and their form as graph inputs."""
