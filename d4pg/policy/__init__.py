"""A policy's graph, its NumPy runner and its file: all that a deployment imports. Private."""
