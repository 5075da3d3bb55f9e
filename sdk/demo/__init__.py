"""The demo: synthetic scenes, a small detector trained on them, and the pipeline over both."""
