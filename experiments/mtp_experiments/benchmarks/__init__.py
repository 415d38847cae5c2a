"""Benchmarks of the engine itself: beside its peers, and beside the machine's bandwidth."""
