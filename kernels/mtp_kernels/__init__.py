"""The fused operations that a model needs, on each back end. Internal to mtp-bench."""
