"""Text to ids and back, and the chat template.

It uses `tokenizers` and Jinja directly: importing transformers takes longer than loading a model.
"""

import json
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


def _template_error(message: str) -> NoReturn:
    raise ValueError(message)


class Tokenizer:
    def __init__(self, backend: Any, template: str | None, special: Mapping[str, str], origin: Path) -> None:
        self.backend = backend
        self.template = template
        self.special = dict(special)  # such as {"eos_token": "<|im_end|>"}
        self.origin = origin
        ends = (backend.token_to_id(text) for text in (*_TURN_ENDS, self.special.get("eos_token", "")))
        self.stop_ids = frozenset(token for token in ends if token is not None)

    def encode(self, text: str, add_special: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise MtpError("the prompt is not valid Unicode; pass it as UTF-8") from error
        return list(self.backend.encode(text, add_special_tokens=add_special).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(list(ids), skip_special_tokens=False))

    def pieces(self, ids: Iterable[int]) -> Iterator[str]:
        """Text as soon as its characters are whole. The pieces add up to `decode(ids)`."""
        stream, seen, shown = DecodeStream(skip_special_tokens=False), [], 0
        for token in ids:
            seen.append(token)
            if piece := stream.step(self.backend, token):
                shown += len(piece)
                yield piece
        if rest := self.decode(seen)[shown:]:
            yield rest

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

    def chat(self, messages: Sequence[Mapping[str, str]], thinking: bool | None = None) -> list[int]:
        """The ids that ask for the assistant's next turn. `thinking=None` leaves it to the template."""
        if self.template is None:
            raise MtpError(f"{self.origin} has no chat template; use --raw to send the prompt as it is")
        switch = {} if thinking is None else {"enable_thinking": thinking}
        try:
            text = self._compiled.render(messages=messages, add_generation_prompt=True, **self.special, **switch)
        except Exception as error:  # a template can fail in any way
            raise MtpError(f"the chat template of {self.origin} failed ({error}); repair it or use --raw") from error
        return self.encode(text, add_special=False)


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
