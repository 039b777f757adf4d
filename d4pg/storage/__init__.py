"""A run's folder, checkpoints and logs, with their versions and migrations. Private."""
