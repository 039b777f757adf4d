"""Watching and recording a saved policy. Private."""
