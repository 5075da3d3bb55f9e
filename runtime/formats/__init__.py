"""The stored descriptions of models and runs."""
