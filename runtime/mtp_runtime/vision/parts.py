"""The image parts of messages, in the forms of OpenAI, Anthropic and transformers."""

from collections.abc import Mapping, Sequence
from typing import Any

from mtp_kernels.errors import MtpError

Message = Mapping[str, Any]
_KINDS = ("image", "image_url", "input_image")
_RESIZING = ("min_pixels", "max_pixels", "resized_height", "resized_width")


def is_image_part(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return False
    return part["type"] in _KINDS if part.get("type") else any(part.get(key) is not None for key in _KINDS)


def source_of(part: Mapping[str, Any]) -> Any:
    """What an image part shows, as `as_image` takes it. None if it only marks a place."""
    for key in (key for key in _RESIZING if part.get(key) is not None):
        raise MtpError(f"{key} is not supported in an image part; remove it, and use --max-image-tokens")
    source = next((part[key] for key in (*_KINDS, "url", "path", "source") if part.get(key) is not None), None)
    encoded = part.get("base64")
    if isinstance(source, Mapping):
        encoded = source.get("data")
        source = source.get("bytes") or source.get("url") or source.get("path")
    return f"data:image/*;base64,{encoded}" if source is None and encoded else source


def wants_low_detail(part: Mapping[str, Any]) -> bool:
    holders = (part, part.get("image_url"))
    return any(isinstance(holder, Mapping) and holder.get("detail") == "low" for holder in holders)


def url_part(url: str, low_detail: bool = False) -> dict[str, Any]:
    """An image part in OpenAI's form."""
    return {"type": "image_url", "image_url": {"url": url} | ({"detail": "low"} if low_detail else {})}


def parts_of(content: Any) -> list[Any]:
    """A message's content as a list of parts."""
    if isinstance(content, list | tuple):
        return list(content)
    return [{"type": "text", "text": content}] if content else []


def image_parts(messages: Sequence[Message]) -> list[Mapping[str, Any]]:
    listed = (message.get("content") for message in messages if isinstance(message, Mapping))
    return [part for parts in listed if isinstance(parts, list | tuple) for part in parts if is_image_part(part)]


def with_image_parts(messages: Sequence[Message], parts: Sequence[Any]) -> list[dict[str, Any]]:
    """The messages with those parts in place of their image parts."""
    left = iter(parts)

    def changed(message: Message) -> dict[str, Any]:
        if not image_parts([message]):
            return dict(message)
        return {**message, "content": [next(left) if is_image_part(part) else part for part in message["content"]]}

    return list(map(changed, messages))


def with_more_images(messages: Sequence[Message], parts: Sequence[Any]) -> list[dict[str, Any]]:
    """The messages with those image parts too: at the places that they mark, or else before the first question."""
    present, left = image_parts(messages), iter(parts)
    if marks := sum(source_of(part) is None for part in present):
        if marks != len(parts):
            raise MtpError(f"{marks} image parts name no image, and {len(parts)} are given; give one for each")
        return with_image_parts(messages, [next(left) if source_of(part) is None else part for part in present])
    result = [dict(message) for message in messages]
    if parts:
        first = next((message for message in result if message.get("role") == "user"), None)
        if first is None:
            raise MtpError("the images have no message of the user's to go in; add one")
        first["content"] = [*parts, *parts_of(first.get("content"))]
    return result


def text_of(content: Any) -> str:
    """A message's content without its images."""
    return "".join(part["text"] for part in parts_of(content) if not is_image_part(part))
