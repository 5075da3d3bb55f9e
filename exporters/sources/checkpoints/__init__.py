"""Reading weights without PyTorch, and without running anything that a file names."""
