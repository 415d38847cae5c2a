"""A vision tower's shape and tensors, and how images are sized for it."""

import hashlib
import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from mtp_kernels.errors import MtpError
from mtp_kernels.grids import TIME
from mtp_kernels.weights import Weight

CHANNELS = 3


@dataclass(frozen=True)
class TowerConfig:
    blocks: int
    width: int
    heads: int
    mlp_width: int
    out_width: int  # the trunk's
    patch: int  # pixels on a side
    frames: int  # copies of each patch, as it was made for video too
    merge: int  # patches on a side of a token
    table_side: int  # of the square of learnt positions
    eps: float = 1e-6
    rope_theta: float = 10_000.0

    @property
    def cell(self) -> int:
        """Pixels on a side of a token."""
        return self.patch * self.merge

    def checked(self, origin: Path, trunk_width: int) -> "TowerConfig":
        if self.width % (4 * self.heads):
            raise MtpError(f"{origin}: the tower's heads do not fit its width; restore its original configuration")
        if self.out_width != trunk_width:
            raise MtpError(
                f"{origin} is the tower of another model (its rows have {self.out_width} values, and this model's "
                f"{trunk_width}); use the one that belongs to this model"
            )
        return self

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Its tensors, under transformers' names. A patch is one row: channel, frame, then its pixels."""
        width, merged = self.width, self.width * self.merge**2
        modules: dict[str, tuple[int, ...]] = {"patch_embed.proj": (width, CHANNELS * self.frames * self.patch**2)}
        block = {
            "norm1": (width,),
            "attn.qkv": (3 * width, width),
            "attn.proj": (width, width),
            "norm2": (width,),
            "mlp.linear_fc1": (self.mlp_width, width),
            "mlp.linear_fc2": (width, self.mlp_width),
        }
        modules |= {f"blocks.{index}.{name}": shape for index in range(self.blocks) for name, shape in block.items()}
        modules |= {"merger.norm": (width,), "merger.linear_fc1": (merged, merged)}
        modules |= {"merger.linear_fc2": (self.out_width, merged)}
        shapes: dict[str, tuple[int, ...]] = {"pos_embed.weight": (self.table_side**2, width)}
        for module, shape in modules.items():
            shapes |= {f"{module}.weight": shape, f"{module}.bias": shape[:1]}
        return shapes


@dataclass(frozen=True)
class Preprocessing:
    """How an image is scaled and normalized. The defaults serve where a checkpoint says nothing."""

    least_pixels: int = 2**16
    most_pixels: int = 2**24
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    deviation: tuple[float, ...] = (0.5, 0.5, 0.5)
    resample: int = 3  # Pillow's number for the filter; this is bicubic


@dataclass(frozen=True)
class Vision:
    """What a checkpoint needs to take images. Its weights are only mapped."""

    origin: Path
    tower: TowerConfig
    tensors: dict[str, Weight]
    preprocessing: Preprocessing
    token: int  # the placeholder, whose embedding the tower's rows replace
    axes: tuple[int, ...]  # that the trunk's rotated pairs follow within an image
    most_tokens: int | None = None  # for an image, if the user has set that

    def within(self, tokens: int | None) -> "Vision":
        """The same, with no image taking more than that many tokens."""
        return replace(self, most_tokens=min(filter(None, [tokens, self.most_tokens]), default=None))

    def cells(self, height: int, width: int) -> tuple[int, int]:
        """The rows and columns of tokens for an image: the nearest to its own size, within the limits on pixels."""
        cell, area = self.tower.cell, height * width
        most = self.preprocessing.most_pixels if self.most_tokens is None else self.most_tokens * cell**2
        most = min(most, self.preprocessing.most_pixels)
        least = min(self.preprocessing.least_pixels, most)
        rows, columns = round(height / cell), round(width / cell)
        if rows * columns * cell**2 > most:
            rows, columns = (max(1, math.floor(side / math.sqrt(area / most) / cell)) for side in (height, width))
        elif rows * columns * cell**2 < least:
            rows, columns = (math.ceil(side * math.sqrt(least / area) / cell) for side in (height, width))
        if self.most_tokens and rows * columns > self.most_tokens:  # rounding up, or a thin image, has overshot
            shorter = max(1, math.floor(math.sqrt(self.most_tokens * min(height, width) / max(height, width))))
            longer = min(max(rows, columns), self.most_tokens // shorter)
            rows, columns = (shorter, shorter if height == width else longer)[:: 1 if height < width else -1]
        return rows, columns

    @cached_property
    def digest(self) -> str:
        """SHA-256 of its settings and the first kilobyte of each tensor."""
        digest = hashlib.sha256(repr((self.tower, self.preprocessing, self.token, self.axes)).encode())
        for weight in self.tensors.values():
            digest.update(weight.data.flat[: 1024 // weight.data.itemsize].tobytes())
        return digest.hexdigest()


def interleaved_axes(sections: list[int], pairs: int) -> tuple[int, ...]:
    """The axis of each rotated pair. The three take turns until the row's and the column's sections are used up."""
    return tuple(pair % 3 if pair < 3 * sections[pair % 3] else TIME for pair in range(pairs))


class NoVision(MtpError):
    """A checkpoint has no vision tower, as opposed to one that cannot be used."""
