"""The `mlx` back end. It uses stock operations only, so Metal runs the code that is tested on CPU."""
