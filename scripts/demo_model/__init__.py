"""Trains the embedded demo model. Its card, in `mtp/demo/`, has the recipe."""
