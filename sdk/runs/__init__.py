"""Detections on disk: runs, results files and what `detect` writes."""
