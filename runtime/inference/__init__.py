"""Running the graph, and reading what it gives."""
