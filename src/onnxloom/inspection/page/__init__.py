"""The HTML page: the graph, with reports laid over it."""
