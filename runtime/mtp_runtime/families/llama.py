"""Llama, and the models that share its type, such as SmolLM2."""

from ..config import Recipe
from .base import Family


class Llama(Family):
    name = gguf_name = "llama"
    recipe = Recipe(gguf_pairs_neighbours=True)
    gguf_rope_factors = True
