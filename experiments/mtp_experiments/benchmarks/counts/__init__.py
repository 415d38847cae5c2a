"""What can be counted of the `mlx` back end, beside mlx-lm and mlx-vlm, on any device."""
