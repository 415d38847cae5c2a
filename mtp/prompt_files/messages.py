"""Conversations, from OpenAI's and ShareGPT's forms to the one that chat templates take."""

import json
from collections.abc import Mapping
from typing import Any

from mtp_kernels.errors import MtpError
from mtp_runtime.vision.parts import is_image_part, source_of, text_of, url_part, wants_low_detail

Messages = list[dict[str, Any]]
_ROLES = {"human": "user", "developer": "system", "observation": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")

KNOWN_ROLES = ("system", "user", "assistant", "tool", "function", "ipython")


def folded(record: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in record.items()}


def is_message(item: Any) -> bool:
    keys = folded(item).keys() if isinstance(item, dict) else set[str]()
    return keys >= {"from", "value"} or ("role" in keys and not keys.isdisjoint(("content", "tool_calls")))


def _part(part: Any) -> dict[str, Any]:
    if is_image_part(part):
        if not isinstance(source := source_of(part), str | None):
            raise MtpError("an image part holds no image; give it a path or a data URL")
        return url_part(source.strip(), wants_low_detail(part)) if source and source.strip() else {"type": "image"}
    if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "text":
            raise MtpError("a message has a text part with no `text`; add it, or remove that part")
        raise MtpError(f"only text and images are supported, and a message has a part of type {kind!s:.40}; remove it")
    return {"type": "text", "text": part["text"]}


def _content(content: Any) -> str | list[dict[str, Any]]:
    """Text, or if it has images, its parts."""
    if not isinstance(content, list):
        if not isinstance(content, str | None):
            raise MtpError("a message's content is not text; put it in quotes")
        return content or ""
    parts = list(map(_part, content))
    return parts if any(map(is_image_part, parts)) else "".join(part["text"] for part in parts)


def _call(call: Any) -> dict[str, Any]:
    """A tool call with its arguments as a mapping. Logs have them as JSON text."""
    try:
        arguments = call["function"].get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        return {**call, "function": call["function"] | {"arguments": {**arguments}}}
    except (ValueError, TypeError, KeyError, AttributeError):
        raise MtpError("a tool call needs a `function` whose arguments are a JSON object; repair that call") from None


def _message(item: Any) -> dict[str, Any]:
    message = folded(item) if is_message(item) else {}
    if message and "role" not in message:
        message = {"role": message.pop("from"), "content": message.pop("value")}
    role = message.get("role")
    if not (isinstance(role, str) and (role := role.strip().lower())):
        raise MtpError("there is no prompt; give each message a `role` and a `content`")
    message |= {"role": _ROLES.get(role, role), "content": _content(message.get("content"))}
    if message["role"] == "system" and not isinstance(message["content"], str):
        raise MtpError("a system message cannot hold an image; put it in a user's message")
    calls = message.pop("tool_calls", None)
    if not calls and message.get("function_call"):  # OpenAI's older form
        calls = [{"type": "function", "function": message.pop("function_call")}]
    return message | ({"tool_calls": list(map(_call, calls if isinstance(calls, list) else [calls]))} if calls else {})


def as_messages(items: list[Any]) -> Messages:
    return list(map(_message, items))


def without_answer(messages: Messages) -> tuple[Messages, str | None]:
    """The messages up to the assistant's final ones, and what those say."""
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    answers = (
        json.dumps(m, ensure_ascii=False) if "tool_calls" in m else text_of(m["content"]) for m in messages[end:]
    )
    return messages[:end], "\n\n".join(answers) or None
