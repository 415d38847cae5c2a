"""A run's files, and how those of older releases are read."""
