"""The commands that check, score, plot and export. Private."""
