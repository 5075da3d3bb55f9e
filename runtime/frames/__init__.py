"""Images, videos and cameras, on their way into the graph."""
