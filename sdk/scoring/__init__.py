"""Matching detections to labels, and measuring how true their scores are."""
