"""The public calls, one for each command."""
