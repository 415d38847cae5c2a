"""The `mlx` back end. It uses stock operations only, so Metal runs the code that is tested on CPU."""

from typing import NamedTuple


class AffineLayout(NamedTuple):
    bits: int
    group: int


# The GGUF types in which each group of weights is a scale times whole codes, plus a bias.
CARRIED = {
    "Q4_0": AffineLayout(4, 32),
    "Q4_1": AffineLayout(4, 32),
    "Q5_0": AffineLayout(5, 32),
    "Q5_1": AffineLayout(5, 32),
    "Q8_0": AffineLayout(8, 32),
    "Q2_K": AffineLayout(2, 16),
    "Q3_K": AffineLayout(3, 16),
    "Q4_K": AffineLayout(4, 32),
    "Q5_K": AffineLayout(5, 32),
    "Q6_K": AffineLayout(6, 16),
    "IQ4_NL": AffineLayout(8, 32),  # their 16 levels are unevenly spaced bytes
    "IQ4_XS": AffineLayout(8, 32),
}
