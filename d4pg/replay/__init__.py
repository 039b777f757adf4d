"""Packing, storing and summarising experience, in NumPy. Private."""
