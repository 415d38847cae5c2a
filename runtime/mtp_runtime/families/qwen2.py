"""Qwen2 and Qwen2.5: Llama with biases on the query, key and value."""

from ..keys import Keys
from .base import Family, Fields


class Qwen2(Family):
    name = gguf_name = "qwen2"

    def from_config(self, keys: Keys) -> Fields:
        return super().from_config(keys) | {"biased": ("q", "k", "v")}
