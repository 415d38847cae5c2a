"""Routed experts that stay on disk, and come into a bounded cache as they are chosen."""
