"""Policies in NumPy, and the workers that run them. Private."""
