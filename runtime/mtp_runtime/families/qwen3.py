"""Qwen3: Llama with a norm on each head's query and key."""

from ..config import Recipe
from .base import Family


class Qwen3(Family):
    name = gguf_name = "qwen3"
    recipe = Recipe(query_key_norms=True)
