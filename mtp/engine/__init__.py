"""Decoding: the round, and the sequences, batches and prefixes around it."""
