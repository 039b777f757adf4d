"""The main process of a run: its loop and its files. Private."""
