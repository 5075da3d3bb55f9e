"""What answers say about a detector: a Bayesian correction to its scores, and estimates of its quality."""
