"""Checkpoints in and out, tokenizers, and the forward pass. Internal to mtp-bench."""
