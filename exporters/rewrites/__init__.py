"""Faster forms of the network that keep its results."""
