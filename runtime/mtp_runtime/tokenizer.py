"""Text to ids and back, and the chat template.

It uses `tokenizers` and Jinja directly: importing transformers takes longer than loading a model.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import tokenizers
from tokenizers.decoders import DecodeStream

from mtp_kernels.errors import MtpError

from .files import read_json, read_text

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
VOCABULARY_FILES = ("vocab.json", "merges.txt", "added_tokens.json", "tokenizer.model")  # without tokenizer.json
_TURN_ENDS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>")  # fine-tunes and GGUF files often name only one
# Byte-level vocabularies write the printable bytes as themselves, and the rest as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + at): byte for at, byte in enumerate(byte for byte in range(256) if byte not in _PRINTABLE)
}


class _Refusal(Exception):
    """A template's own objection to the messages."""


def _template_error(message: str) -> NoReturn:
    raise _Refusal(message)


class Tokenizer:
    def __init__(self, backend: Any, template: str | None, special: Mapping[str, str], origin: Path) -> None:
        self.backend = backend
        self.template = template
        self.special = dict(special)  # such as {"eos_token": "<|im_end|>"}
        self.origin = origin
        ends = (backend.token_to_id(text) for text in (*_TURN_ENDS, self.special.get("eos_token", "")))
        self.stop_ids = frozenset(token for token in ends if token is not None)

    def _encoding(self, text: str, add_special: bool) -> Any:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise MtpError("the prompt is not valid Unicode; pass it as UTF-8") from error
        return self.backend.encode(text, add_special_tokens=add_special)

    def encode(self, text: str, add_special: bool = True) -> list[int]:
        return list(self._encoding(text, add_special).ids)

    def encode_with_ends(self, text: str) -> tuple[list[int], list[int]]:
        """A rendered chat's ids, and where in the text each ends."""
        encoding = self._encoding(text, add_special=False)
        return list(encoding.ids), [end for _, end in encoding.offsets]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(list(ids), skip_special_tokens=False))

    def pieces(self, ids: Iterable[int]) -> Iterator[str]:
        """Text as soon as its characters are whole. The pieces add up to `decode(ids)`."""
        text = Detokenizer(self)
        yield from filter(None, map(text.add, ids))
        if rest := text.rest():
            yield rest

    def token_bytes(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character."""
        text, spelling = self.decode([token]), self.backend.id_to_token(token) or ""
        if "\ufffd" in text and set(spelling) <= _BYTE_OF.keys():
            fallback = re.fullmatch("<0x([0-9A-F]{2})>", spelling)
            return bytes.fromhex(fallback[1]) if fallback else bytes(_BYTE_OF[letter] for letter in spelling)
        return text.encode()

    def token_texts(self, ids: Iterable[int]) -> list[str]:
        """The text that each token adds. A character that spans tokens goes to the last of them."""
        stream = DecodeStream(skip_special_tokens=False)
        return [stream.step(self.backend, token) or "" for token in ids]

    @cached_property
    def _compiled(self) -> Any:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        helpers = {"raise_exception": _template_error, "strftime_now": lambda form: datetime.now().strftime(form)}
        return sandbox.from_string(self.template or "", helpers)

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """The text that asks for the assistant's next turn. `variables` are the template's, such as `tools`."""
        if self.template is None:
            raise MtpError(f"{self.origin} has no chat template; use --raw to send the prompt as it is")
        if variables.get("tools") and "tools" not in self.template:
            raise MtpError(f"the chat template of {self.origin} has no place for tools; leave them out")
        try:
            fixed = {**self.special, "messages": messages, "add_generation_prompt": True}
            return str(self._compiled.render({**variables, **fixed}))
        except _Refusal as error:
            raise MtpError(f"the chat template refuses these messages ({error}); change them") from None
        except Exception as error:  # a template can fail in any way
            raise MtpError(f"the chat template of {self.origin} failed ({error}); repair it or use --raw") from error

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        thinking: bool | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The rendered chat's ids. `thinking=None` leaves it to the variables and the template."""
        switch = {} if thinking is None else {"enable_thinking": thinking}
        return self.encode(self.render(messages, {**(variables or {}), **switch}), add_special=False)


class Detokenizer:
    """Text as soon as its characters are whole."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._stream = tokenizer, DecodeStream(skip_special_tokens=False)
        self._ids: list[int] = []
        self._shown = 0

    def add(self, token: int) -> str:
        self._ids.append(token)
        piece: str = self._stream.step(self._tokenizer.backend, token) or ""
        self._shown += len(piece)
        return piece

    def rest(self) -> str:
        """What is left at the end: a character that was never finished."""
        return self._tokenizer.decode(self._ids)[self._shown :]


def _backend(folder: Path, settings: Mapping[str, Any]) -> Any:
    if not (folder / "tokenizer.json").exists():
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
    backend = tokenizers.Tokenizer.from_str(read_text(folder / "tokenizer.json"))
    backend.no_truncation()
    backend.no_padding()
    for number, token in sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
        if backend.id_to_token(int(number)) is None:  # some are listed in tokenizer_config.json alone
            backend.add_tokens([tokenizers.AddedToken(**token)])
    return backend


def _template(folder: Path, settings: Mapping[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    template = settings.get("chat_template") or read_json(folder / "chat_template.json", optional=True).get(
        "chat_template"
    )
    if isinstance(template, list):
        template = next((named["template"] for named in template if named["name"] == "default"), None)
    return None if template is None else str(template)


def folder_tokenizer(folder: Path) -> Tokenizer | None:
    if not any((folder / name).exists() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
        return None
    settings = read_json(folder / "special_tokens_map.json", optional=True)
    settings |= read_json(folder / "tokenizer_config.json", optional=True)
    try:
        named = {key: settings[key] for key in ("bos_token", "eos_token", "pad_token") if settings.get(key)}
        special = {key: token["content"] if isinstance(token, dict) else token for key, token in named.items()}
        return Tokenizer(_backend(folder, settings), _template(folder, settings), special, folder)
    except MtpError:
        raise
    except Exception as error:  # `tokenizers` raises plain exceptions
        raise MtpError(
            f"cannot read tokenizer.json or tokenizer_config.json in {folder} ({error!s:.120}); download them again"
        ) from error
