"""The images of a prompt set: those that records hold in a field of their own, and the files that they name."""

import base64
import hashlib
import re
from pathlib import Path
from typing import Any

from mtp_kernels.errors import MtpError
from mtp_runtime.vision.images import Image, as_image, from_file, is_data_url, is_remote, local_path
from mtp_runtime.vision.parts import (
    image_parts,
    source_of,
    url_part,
    wants_low_detail,
    with_image_parts,
    with_more_images,
)

from .messages import Messages

IMAGE_FIELDS = ("image", "images", "image_path", "image_file", "image_url")
COPIES = ".images"  # after the name of a prompt file's copy, for the folder of its images' copies
MAX_IMAGE_BYTES = 2**30  # of the files that the chosen prompts name
_ENDING = re.compile(r"\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|hei[cf])$", re.IGNORECASE)
_SIGNATURE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|BM....\0{4}|II\*\0|MM\0\*|....ftypavi", re.DOTALL
)
_MARK = re.compile(r"\n?<image>\n?")  # LLaVA's, for an image's place


def embedded(content: bytes) -> str | None:
    """The data URL of a table's binary value, if that begins as an image does."""
    return f"data:image/*;base64,{base64.b64encode(content).decode()}" if _SIGNATURE.match(content) else None


def _source(value: Any) -> str | None:
    """A field's value, if it is an image. Data sets use these names for other things too."""
    source = source_of({"image": value})
    is_image = isinstance(source, str) and (is_data_url(source) or _ENDING.search(source.strip()))
    return source.strip() if is_image else None


def field_images(fields: dict[str, Any]) -> tuple[str, list[str]]:
    """The first of a record's image fields that has a value, and the images in it, if that is what it holds."""
    name = next((name for name in IMAGE_FIELDS if fields.get(name) and str(fields[name])[:80].strip()), "")
    values = fields.get(name, [])
    sources = list(map(_source, values if isinstance(values, list) else [values]))
    return name, list(filter(None, sources)) if all(sources) else []


def _marked(content: Any) -> Any:
    """Text with an empty image part for each of its marks."""
    if not (isinstance(content, str) and _MARK.search(content)):
        return content
    first, *rest = ([{"type": "text", "text": text}] * bool(text) for text in _MARK.split(content))
    return first + [part for text in rest for part in ({"type": "image"}, *text)]


def with_field_images(messages: Messages, sources: list[str]) -> Messages:
    """The messages with those images: at `<image>` marks, at parts that name none, or before the first question."""
    if sources:
        messages = [m | {"content": _marked(m["content"])} if m["role"] == "user" else m for m in messages]
    return with_more_images(messages, list(map(url_part, sources)))


def shortened(messages: Messages) -> Messages:
    """The messages for a table: each data URL has become the start of its digest."""

    def short(part: Any) -> Any:
        source = source_of(part)
        return url_part(f"sha256:{as_image(source).digest.hex()[:16]}") if is_data_url(source) else part

    return with_image_parts(messages, list(map(short, image_parts(messages))))


class ImageFiles:
    """Reads the files that a prompt set names. A run keeps copies of them, which are found first."""

    def __init__(self, prompts: Path | None) -> None:
        self._folder = prompts.parent if prompts else Path()
        self._copies = prompts and prompts.with_name(prompts.name + COPIES)
        self.read: dict[str, bytes] = {}  # by the names of their copies
        self._urls: dict[str, str] = {}
        self._bytes = 0

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(b"".join(hashlib.sha256(content).digest() for content in self.read.values())).digest()

    def _file(self, source: str, copy: str) -> Image:
        if self._copies and (self._copies / copy).is_file():
            return from_file(self._copies / copy)
        as_given, from_windows = (self._folder / local_path(text) for text in (source, source.replace("\\", "/")))
        return from_file(from_windows if "\\" in source and from_windows.exists() else as_given)

    def _url(self, source: str) -> str:
        if is_data_url(source) or is_remote(source):
            return as_image(source).data_url
        if source not in self._urls:
            copy = hashlib.sha256(source.encode()).hexdigest()[:32]
            image = self._file(source, copy)
            self._bytes += len(image.content)
            if self._bytes > MAX_IMAGE_BYTES:
                raise MtpError(f"the images so far are over {MAX_IMAGE_BYTES // 2**30} GiB; use --sample")
            image.decoded()
            self.read[copy], self._urls[source] = image.content, image.data_url
        return self._urls[source]

    def inlined(self, messages: Messages) -> Messages:
        """The messages with every image as a data URL, which any worker or server can read."""
        parts = [url_part(self._url(source_of(part)), wants_low_detail(part)) for part in image_parts(messages)]
        return with_image_parts(messages, parts)
