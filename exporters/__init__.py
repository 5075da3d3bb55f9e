"""Graphs: head recognition, rewrites, the calibrated tail and precision. `sdk.export` drives them."""
