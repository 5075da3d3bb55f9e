"""Models for other runtimes than edgecal's."""
