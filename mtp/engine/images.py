"""The images of a prompt, from wherever its caller has put them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mtp_kernels.errors import MtpError
from mtp_runtime.vision.config import Vision
from mtp_runtime.vision.images import Image, Opener, as_image, opened
from mtp_runtime.vision.parts import image_parts, source_of, wants_low_detail, with_image_parts, with_more_images
from mtp_runtime.vision.placing import place


class Attached(NamedTuple):
    """A conversation's images, and its messages as a template takes them."""

    messages: Sequence[Mapping[str, Any]]
    images: Sequence[Image] = ()
    low_detail: Sequence[bool] = ()

    def placed(self, vision: Vision, ids: Sequence[int], most: int) -> list[int]:
        """The rendered messages' ids, with the images in them."""
        if ids.count(vision.token) != len(self.images):
            raise MtpError(
                f"the messages have {len(self.images)} images, and their text has {ids.count(vision.token)} of the "
                "token that stands for one; remove that token from them, or use a chat template that takes images"
            )
        return place(vision, ids, self.images, most, self.low_detail)


def attached(messages: Sequence[Mapping[str, Any]], more: Sequence[Any] = (), opener: Opener = as_image) -> Attached:
    """Takes the images out of the messages, after adding `more` to them."""
    if not (more or image_parts(messages)):
        return Attached(messages)
    parts = image_parts(messages := with_more_images(messages, [{"image": source} for source in more]))
    images = opened(list(map(source_of, parts)), opener)
    marked = with_image_parts(messages, [{"type": "image"}] * len(parts))
    return Attached(marked, images, list(map(wants_low_detail, parts)))
