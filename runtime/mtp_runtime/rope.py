"""RoPE's ways of reaching past the context that a model was trained on."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Yarn:
    """YaRN's settings, named as in transformers, so that `asdict` gives a config's keys. `yarn` fills in defaults."""

    factor: float
    original_max_position_embeddings: int
    attention_factor: float  # on the rotated dimensions of both queries and keys
    beta_fast: float = 32.0  # a pair that turns more often than this in the original context keeps its speed
    beta_slow: float = 1.0  # one that turns less often than this is stretched by the whole factor
    truncate: bool = True  # the ramp between them starts and ends at whole pairs

    def stretch(self, theta: float, rotated: int) -> NDArray[Any]:
        """What divides each pair's frequency."""
        first, last = (
            rotated / 2 * math.log(self.original_max_position_embeddings / (2 * math.pi * turns), theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, rotated - 1)
        stretched = np.clip((np.arange(rotated // 2) - first) / (last - first or 1e-3), 0, 1)
        return np.asarray(1 / (1 - stretched + stretched / self.factor))


def yarn_gain(factor: float, strength: float = 1.0) -> float:
    """YaRN's usual attention factor. Configs call `strength` mscale."""
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def yarn(
    factor: float,
    original_context: int,
    beta_fast: float | None = None,
    beta_slow: float | None = None,
    attention_factor: float | None = None,
    truncate: bool = True,
) -> Yarn:
    """The value for `ModelConfig.yarn`, which is all that a reader need set. None, or 0, means YaRN's default.

    `attention_factor` replaces `yarn_gain(factor)`, as in transformers; GGUF's `attn_factor` multiplies it.
    """
    gain = attention_factor or yarn_gain(factor)
    return Yarn(factor, original_context, gain, beta_fast or Yarn.beta_fast, beta_slow or Yarn.beta_slow, truncate)


def llama3_stretch(theta: float, rotated: int, factor: float, context: float, turns: list[float]) -> tuple[float, ...]:
    """Llama 3's `rope_stretch`: pairs that turn often in the original context keep their speed, and slow ones not."""
    kept = np.interp(context / (2 * math.pi * theta ** (np.arange(0, rotated, 2) / rotated)), turns, [0, 1])
    return tuple((1 / (kept + (1 - kept) / factor)).tolist())
