"""What a family's file says. The defaults are those of the plainest decoder, so it gives only its differences."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.weights import Weight

from ..config import ModelConfig, Recipe
from ..keys import Keys

Fields = dict[str, Any]  # of `ModelConfig`, or of a file


class Joined(NamedTuple):
    """A stored matrix that holds the rows of several of ours. Names are those within a layer."""

    name: str
    rows: Mapping[str, NDArray[np.intp]]  # where each of ours has its rows
    split_in_gguf: bool = False  # current GGUF files hold ours instead

    @property
    def height(self) -> int:
        return sum(map(len, self.rows.values()))


class Family:
    name: ClassVar[str]  # a config's `model_type`
    gguf_name: ClassVar[str]
    recipe: ClassVar[Recipe] = Recipe()

    # Config.

    default_head_size: ClassVar[int | None] = None  # None for the width over the heads
    default_rope_theta: ClassVar[float | None] = 1e4
    default_rotated_share: ClassVar[float] = 1
    nested: ClassVar[bool] = False  # the text model sits in `text_config`, and in MLX under `language_model`
    takes_images: ClassVar[bool] = False  # through the tower in `vision/`
    drafter_type: ClassVar[str | None] = None  # the `model_type` of a head's own folder, if other engines read one

    def claims(self, model_type: str, keys: Keys) -> bool:
        return model_type == self.name

    def plain_keys(self, keys: Keys) -> Keys:
        """What the reader of all families' keys is shown of a config."""
        return keys

    def from_config(self, keys: Keys) -> Fields:
        """The fields of `ModelConfig` that are this family's own, from `config.json`."""
        return {"mlp_width": keys.width("intermediate_size")}

    def to_config(self, config: ModelConfig) -> Fields:
        """The keys that `from_config` reads."""
        return {"intermediate_size": config.mlp_width}

    gguf_lists: ClassVar[tuple[str, ...]] = ()  # the keys whose value may differ from layer to layer

    def claims_gguf(self, architecture: str, keys: Keys) -> bool:
        return architecture == self.gguf_name

    def plain_gguf_keys(self, keys: Keys) -> Keys:
        """As `plain_keys`, for GGUF's."""
        return keys

    def from_gguf(self, keys: Keys) -> Fields:
        """As `from_config`, from GGUF's keys without their architecture."""
        return {"mlp_width": keys.width("feed_forward_length")}

    def from_gguf_tensors(self, keys: Keys, weights: Mapping[str, Weight]) -> Fields:
        """The fields that only a GGUF file's tensors show."""
        return {}

    def to_gguf(self, config: ModelConfig) -> Fields:
        """The keys that `from_gguf` reads, and any others that llama.cpp needs."""
        return {"feed_forward_length": config.mlp_width}

    # Tensor names. Ours are in `schema.py`, and GGUF's usual ones in `read/gguf_names.py`.

    gguf_tensors: ClassVar[Mapping[str, str]] = {}  # by our name within a layer, where GGUF's is not the usual one
    gguf_rope_factors: ClassVar[bool] = False  # llama.cpp reads `rope_freqs` for it

    def our_name(self, stored: str) -> str:
        """A safetensors tensor's name as most families have it."""
        return stored

    def mlx_name(self, ours: str) -> str:
        """A module's name in mlx-lm's model."""
        return ours

    def joined(self, config: ModelConfig) -> list[Joined]:
        return []


def find_joined(groups: list[Joined], name: str) -> tuple[str, Joined, NDArray[np.intp]] | None:
    """The stored matrix that holds the rows of one of ours: its full name, its group, and those rows."""
    for group in groups:
        for part, rows in group.rows.items():
            if name.endswith(f".{part}"):
                return name.removesuffix(part) + group.name, group, rows
    return None
