"""`check-gpu`: the whole GPU path, tried once on this machine."""
