"""Writes checkpoints: FP16 siblings, MLX folders and GGUF files."""
