"""The one boundary between a simulator and everything else. Private."""
