"""Gives each image of a prompt its run of tokens."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.errors import MtpError, MtpWarning
from mtp_kernels.grids import Grid

from ..tokenizer import PromptTooLong
from .config import Vision
from .images import Image

MAX_PROMPT_PIXELS = 2**28  # of all a prompt's images, before they are scaled
LOW_DETAIL_TOKENS = 256
_SLOW_TOKENS = 4096  # attention within an image costs their square


@dataclass(frozen=True)
class Placed:
    """An image in a prompt."""

    grid: Grid
    digest: bytes
    pixels: NDArray[np.uint8] = field(repr=False, compare=False)  # [height, width, channel], scaled to the grid


class ImagePrompt(list[int]):
    """A prompt's token ids, and the images that some of them stand for. A slice or a copy is only ids."""

    def __init__(self, ids: Iterable[int] = (), images: Sequence[Placed] = ()) -> None:
        super().__init__(ids)
        self.images = tuple(images)


def images_of(ids: object) -> tuple[Placed, ...]:
    return ids.images if isinstance(ids, ImagePrompt) else ()


def with_images(ids: list[int], images: Sequence[Placed]) -> list[int]:
    return ImagePrompt(ids, images) if images else ids


def spliced(ids: Sequence[int], start: int, stop: int, new: Iterable[int]) -> list[int]:
    """The prompt with other tokens in place of those from `start` to `stop`."""
    result, images = [*ids[:start], *new, *ids[stop:]], []
    for image in images_of(ids):
        if start < image.grid.end and image.grid.start < stop:
            raise MtpError("that length would cut an image; raise it, or lower --max-image-tokens")
        moved = image.grid._replace(start=image.grid.start + len(result) - len(ids))
        images.append(image if image.grid.start < stop else replace(image, grid=moved))
    return with_images(result, images)


def _scaled(vision: Vision, image: Image) -> NDArray[np.uint8]:
    picture, cell = image.decoded(), vision.tower.cell
    rows, columns = vision.cells(picture.height, picture.width)
    if rows * columns > _SLOW_TOKENS and not vision.most_tokens:
        notice = f"{image.name} takes {rows * columns:,} tokens, which is slow; --max-image-tokens scales it down"
        warnings.warn(notice, MtpWarning, stacklevel=2)
    return np.asarray(picture.resize((columns * cell, rows * cell), vision.preprocessing.resample))


def _widened(ids: Sequence[int], token: int, counts: Sequence[int]) -> list[int]:
    """The ids with a placeholder for each token of each image. They may have that already, or one for each image."""
    found = sum(each == token for each in ids)
    if found == sum(counts):
        return list(ids)
    if found != len(counts):
        raise MtpError(
            f"the prompt has {len(counts)} images and {found} of their placeholder, token {token}; give one for each "
            "in a raw prompt, and in messages none, with a chat template that takes images"
        )
    left = iter(counts)
    return [each for given in ids for each in [given] * (next(left) if given == token else 1)]


def place(
    vision: Vision, ids: Sequence[int], images: Sequence[Image], most: int, low_detail: Sequence[bool] = ()
) -> list[int]:
    """The ids with those images at their placeholders. Every limit is checked before any image is decoded."""
    sized = [vision.within(LOW_DETAIL_TOKENS) if low else vision for low in low_detail or [False] * len(images)]
    sizes = [image.size for image in images]
    if sum(width * height for width, height in sizes) > MAX_PROMPT_PIXELS:
        raise MtpError(f"the prompt's images have over {MAX_PROMPT_PIXELS:,} pixels in all; scale them down")
    counts = [int(np.prod(each.cells(*size))) for each, size in zip(sized, sizes, strict=True)]
    if sum(counts) > most or len(ids := _widened(ids, vision.token, counts)) > most:
        raise PromptTooLong(
            f"the prompt is beyond the context of {most} tokens, as its images take {sum(counts)}; shorten it, "
            "or lower --max-image-tokens"
        )
    placed, cell = list[Placed](), vision.tower.cell
    for each, image in zip(sized, images, strict=True):
        pixels, start = _scaled(each, image), ids.index(vision.token, placed[-1].grid.end if placed else 0)
        grid = Grid(start, pixels.shape[0] // cell, pixels.shape[1] // cell)
        if ids[start : grid.end] != [vision.token] * (grid.end - start):
            raise MtpError(f"{image.name} takes {grid.end - start} tokens in a row; give one placeholder for it")
        placed.append(Placed(grid, image.digest, pixels))
    return ImagePrompt(ids, placed)
