"""Text to ids and back, and the chat template.

It uses `tokenizers` directly: importing transformers takes longer than loading a model.
"""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.decoders import DecodeStream

from mtp_kernels.errors import MtpError, MtpWarning

from .byte_tokens import Mender, byte_tokens
from .files import read_json, read_text

TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
TOKENIZER_FILES = (
    TOOL_TEMPLATE_FILE,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
VOCABULARY_FILES = ("vocab.json", "merges.txt", "tokenizer.model")  # without tokenizer.json
MAX_CHARACTERS = 2**24  # of a prompt: 64 for each token of a 262,144-token context
_MAX_MESSAGES = 2**16
_PIECE, _OVERLAP = 2**14, 2**9  # characters, in which a long text is counted
_SEAM = 8  # tokens by which the count of a piece may be too high
_TURN_ENDS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>")  # fine-tunes and GGUF files often name only one
_GEMMA_ENDS = ("<turn|>", "<|tool_response>", "<eos>")  # it asks for a tool's result with the second
# The tokens that transformers' classes name when the files do not.
_CLASS_TOKENS = {"Qwen": ("unk_token", "eos_token", "pad_token"), "GPT2": ("unk_token", "eos_token", "bos_token")}
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Byte-level vocabularies write the printable bytes as themselves, and the rest as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + at): byte for at, byte in enumerate(byte for byte in range(256) if byte not in _PRINTABLE)
}


class PromptTooLong(MtpError):
    """A prompt has more tokens than its caller has room for, or more characters than any prompt may."""

    @classmethod
    def in_tokens(cls, most: int, count: int | None = None) -> "PromptTooLong":
        tokens = count or f"over {most}"
        return cls(f"the prompt has {tokens} tokens, beyond the model's context of {most}; shorten it")

    @classmethod
    def in_characters(cls) -> "PromptTooLong":
        return cls(f"the prompt is over the limit of {MAX_CHARACTERS:,} characters; shorten it")


def _line(error: Exception) -> str:
    return " ".join(str(error)[:300].split()) or type(error).__name__


class Tokenizer:
    """Given `most`, its methods raise `PromptTooLong` for more tokens than that, having read little more."""

    def __init__(
        self,
        backend: Any,
        template: str | None,
        special: Mapping[str, str],
        origin: Path,
        tool_template: str | None = None,
    ) -> None:
        self.backend = backend
        self.template, self.tool_template = template, tool_template  # the second takes over when tools are offered
        self.special = dict(special)  # such as {"eos_token": "<|im_end|>"}; templates read them
        self.origin = origin
        self.byte_of = byte_tokens(backend)
        self.is_gemmas = backend.token_to_id(_GEMMA_ENDS[0]) is not None  # so replies are in Gemma 4's markup
        named = (*(_GEMMA_ENDS if self.is_gemmas else _TURN_ENDS), self.special.get("eos_token", ""))
        ends = map(backend.token_to_id, named)
        self.stop_ids = frozenset(token for token in ends if token is not None)

    @property
    def stored_templates(self) -> Any:
        """Its templates as a tokenizer's config holds them, and as GGUF's writer takes them."""
        named = {"default": self.template, "tool_use": self.tool_template}
        return (
            [{"name": n, "template": text} for n, text in named.items() if text]
            if self.tool_template
            else self.template
        )

    def _is_surely_over(self, text: str, most: int) -> bool:
        """Counts tokens piece by piece. Each piece is read after the end of the last, whose own count is taken off,
        so that a word which is cut in two counts as it does whole."""
        count = 0
        for start in range(0, len(text), _PIECE):
            before = text[max(0, start - _OVERLAP) : start]
            both = [before + text[start : start + _PIECE], before]
            longer, shorter = self.backend.encode_batch_fast(both, add_special_tokens=False)
            if (count := count + len(longer) - len(shorter) - _SEAM) > most:
                return True
        return False

    def _encoding(self, text: str, add_special: bool, most: int | None) -> Any:
        if len(text) > MAX_CHARACTERS:
            raise PromptTooLong.in_characters()
        try:
            size = len(text.encode())
        except UnicodeEncodeError as error:
            raise MtpError("the prompt is not valid Unicode; pass it as UTF-8") from error
        if size <= _PIECE:
            encoding = self.backend.encode(text, add_special_tokens=add_special)
        elif most is not None and size > most and self._is_surely_over(text, most):
            raise PromptTooLong.in_tokens(most)
        else:  # only a batch lets other threads run meanwhile
            [encoding] = self.backend.encode_batch([text], add_special_tokens=add_special)
        if most is not None and len(encoding) > most:
            raise PromptTooLong.in_tokens(most, len(encoding))
        return encoding

    def encode(self, text: str, add_special: bool = True, most: int | None = None) -> list[int]:
        return list(self._encoding(text, add_special, most).ids)

    def encode_with_ends(self, text: str, most: int | None = None) -> tuple[list[int], list[int]]:
        """A rendered chat's ids, and where in the text each ends."""
        encoding = self._encoding(text, False, most)
        return list(encoding.ids), [end for _, end in encoding.offsets]

    def decode(self, ids: Sequence[int]) -> str:
        mended = Mender(self.byte_of).mended(ids) if self.byte_of else list(ids)
        return str(self.backend.decode(mended, skip_special_tokens=False))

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
        return list(map(Detokenizer(self).add, ids))

    def render(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any], most: int | None = None
    ) -> str:
        """The text that asks for the assistant's next turn. `variables` are the template's, such as `tools`."""
        from .templates import Overflow, Refusal, characters, rendered

        template = (variables.get("tools") is not None and self.tool_template) or self.template
        if template is None:
            raise MtpError(f"{self.origin} has no chat template; use --raw to send the prompt as it is")
        if variables.get("tools") and "tools" not in template:
            raise MtpError(f"the chat template of {self.origin} has no place for tools; leave them out")
        for name in filter(variables.get, ("chat_template", "continue_final_message")):
            raise MtpError(f"{name} is not supported among a template's variables; send the text as a raw prompt")
        if most is not None and len(messages) > most:
            raise PromptTooLong.in_tokens(most)
        if len(messages) > _MAX_MESSAGES:
            raise PromptTooLong(f"the prompt is over the limit of {_MAX_MESSAGES:,} messages; shorten it")
        if characters([messages, variables], MAX_CHARACTERS) > MAX_CHARACTERS:
            raise PromptTooLong.in_characters()
        try:
            return rendered(template, messages, {**self.special, **variables}, MAX_CHARACTERS)
        except Refusal as error:
            raise MtpError(f"the chat template refuses these messages ({_line(error)}); change them") from None
        except Overflow:
            raise MtpError(
                f"the chat template of {self.origin} makes over {MAX_CHARACTERS:,} characters; "
                "shorten the prompt, repair the template or use --raw"
            ) from None
        except Exception as error:  # a template can fail in any way
            raise MtpError(
                f"the chat template of {self.origin} failed ({_line(error)}); repair it or use --raw"
            ) from error

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        thinking: bool | None = None,
        variables: Mapping[str, Any] | None = None,
        most: int | None = None,
    ) -> list[int]:
        """The rendered chat's ids. `thinking=None` leaves it to the variables and the template."""
        switch = {} if thinking is None else {"enable_thinking": thinking}
        return self.encode(self.render(messages, {**(variables or {}), **switch}, most), False, most)


class Detokenizer:
    """Text as soon as its characters are whole."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._stream = tokenizer, DecodeStream(skip_special_tokens=False)
        self._mender = Mender(tokenizer.byte_of)
        self._ids: list[int] = []
        self._shown = 0

    def add(self, token: int) -> str:
        self._ids.append(token)
        piece = "".join(self._stream.step(self._tokenizer.backend, each) or "" for each in self._mender.add(token))
        self._shown += len(piece)
        return piece

    def rest(self) -> str:
        """What is left at the end: a character that was never finished."""
        return self._tokenizer.decode(self._ids)[self._shown :]


def _settings(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json with the older files, which transformers puts first unless that lists its added tokens."""
    config = read_json(folder / "tokenizer_config.json", optional=True)
    older = read_json(folder / "special_tokens_map.json", optional=True)
    settings = older | config if "added_tokens_decoder" in config else config | older
    if isinstance(named := settings.get("extra_special_tokens"), dict):
        settings |= named | {"extra_special_tokens": list(named.values())}
    return settings


def _content(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: token for key, token in settings.items() if key.endswith("_token") and isinstance(token, str | dict)}


def _added(token: Any, **defaults: bool) -> Any:
    flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token} if isinstance(token, dict) else {}
    return tokenizers.AddedToken(_content(token), **defaults | flags)


def _add_tokens(backend: Any, folder: Path, settings: Mapping[str, Any]) -> None:
    """Adds the tokens that only the settings list, and gives the others the flags that they have there."""
    known = backend.get_added_tokens_decoder()
    listed = {int(number): token for number, token in settings.get("added_tokens_decoder", {}).items()}
    if "added_tokens_decoder" not in settings:
        older = read_json(folder / "added_tokens.json", optional=True)
        listed = {number: token for token, number in older.items() if number not in known}
    for number, token in sorted(listed.items()):
        added = _added(token)
        if backend.id_to_token(number) in (None, added.content) and repr(added) != repr(known.get(number)):
            backend.add_tokens([added])
        if backend.id_to_token(number) != added.content:
            notice = f"{folder}: tokenizer.json does not give the added token {added.content!r:.60} its id {number}"
            warnings.warn(f"{notice}; download the tokenizer's files again", MtpWarning, stacklevel=2)
    unnamed = settings.get("extra_special_tokens") or []
    whole = {token.content for token in backend.get_added_tokens_decoder().values()}
    special = [*_named_tokens(settings).values(), *unnamed, *(settings.get("additional_special_tokens") or [])]
    backend.add_tokens([_added(token, special=True) for token in special if _content(token) not in {"", *whole}])


def _needs_transformers(backend: Any, settings: Mapping[str, Any]) -> bool:
    """Whether the settings have transformers build another tokenizer than the one in tokenizer.json."""
    bytewise = isinstance(backend.decoder, tokenizers.decoders.ByteLevel)
    rebuilt = "Llama" in str(settings.get("tokenizer_class")) and not bytewise  # by `legacy` and `add_prefix_space`
    return rebuilt or any(map(settings.get, ("add_prefix_space", "fix_mistral_regex", "fast_tokenizer_files")))


def _backend(folder: Path, settings: Mapping[str, Any]) -> tuple[Any, dict[str, str]]:
    """The tokenizer, and its tokens that have names."""
    if (folder / "tokenizer.json").exists():
        backend = tokenizers.Tokenizer.from_str(read_text(folder / "tokenizer.json"))
        if not _needs_transformers(backend, settings):
            _add_tokens(backend, folder, settings)
            backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
            implied = _CLASS_TOKENS.get(str(settings.get("tokenizer_class"))[:4], ())
            named = {name: "<|endoftext|>" for name in implied if name not in settings}
            return backend, named | {name: _content(token) for name, token in _named_tokens(settings).items() if token}
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return theirs.backend_tokenizer, theirs.special_tokens_map


def _check_unused(backend: Any, folder: Path, settings: Mapping[str, Any]) -> None:
    """Refuses the settings that would change results, and warns of those that tokenizer.json overrules."""
    cleaning = "clean_up_tokenization_spaces"
    forced = settings.get(f"{cleaning}_for_bpe_even_though_it_will_corrupt_output")
    cleans = forced or not isinstance(backend.model, tokenizers.models.BPE)
    for key in filter(settings.get, ["sanitize_control_tokens", *[cleaning] * bool(cleans)]):
        raise MtpError(f"{folder}: {key} in tokenizer_config.json is not supported; set it to false")
    around = backend.encode("a").special_tokens_mask or [0]
    for key, added in (("add_bos_token", around[0]), ("add_eos_token", around[-1])):
        if settings.get(key) not in (None, bool(added)):
            notice = f"{folder}: {key} in tokenizer_config.json is unused, as in transformers"
            warnings.warn(f"{notice}; the post_processor of tokenizer.json overrules it", MtpWarning, stacklevel=2)


def _templates(folder: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    """By name. Files of their own come before the settings."""
    paths = {"default": folder / "chat_template.jinja", "tool_use": folder / TOOL_TEMPLATE_FILE}
    if found := {name: read_text(path) for name, path in paths.items() if path.exists()}:
        return found
    given = settings.get("chat_template") or read_json(folder / "chat_template.json", optional=True).get(
        "chat_template"
    )
    if isinstance(given, list):
        given = {named["name"]: named["template"] for named in given}
    named = given if isinstance(given, dict) else {"default": given}
    return {name: str(template) for name, template in named.items() if template is not None}


def folder_tokenizer(folder: Path) -> Tokenizer | None:
    if not any((folder / name).exists() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
        return None
    try:
        settings = _settings(folder)
        backend, named = _backend(folder, settings)
        # These three serve training: transformers cuts and pads only on request.
        backend.no_truncation()
        backend.no_padding()
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None
        _check_unused(backend, folder, settings)
        templates = _templates(folder, settings)
        return Tokenizer(backend, templates.get("default"), named, folder, templates.get("tool_use"))
    except (MtpError, MtpWarning):
        raise
    except Exception as error:  # `tokenizers` raises plain exceptions
        raise MtpError(
            f"cannot read tokenizer.json or tokenizer_config.json in {folder} ({error!s:.120}); download them again"
        ) from error
