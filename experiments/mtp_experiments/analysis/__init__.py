"""From trials to figures: statistics, the cost model, replay, divergence and quality."""
