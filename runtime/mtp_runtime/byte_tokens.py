"""Runs of tokens that each stand for one byte, such as `<0xF0>`, in a vocabulary that falls back on them."""

import codecs
from collections.abc import Iterable, Mapping
from typing import Any


def byte_tokens(backend: Any) -> dict[int, int]:
    """The byte of each such token, if the vocabulary has them."""
    ids = [backend.token_to_id(f"<0x{byte:02X}>") for byte in range(256)]
    if not getattr(backend.model, "byte_fallback", False) or any(ids[byte] is None for byte in "\ufffd".encode()):
        return {}
    return {token: byte for byte, token in enumerate(ids) if token is not None}


class Mender:
    """Puts U+FFFD's tokens in place of bytes that are no UTF-8.

    For one such byte, `tokenizers` blanks a whole run, with any characters of it that a stream has already shown.
    """

    def __init__(self, byte_of: Mapping[int, int]) -> None:
        self._byte_of, self._token_of = byte_of, {byte: token for token, byte in byte_of.items()}
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def _whole(self, more: bytes, ends: bool) -> list[int]:
        return [self._token_of[byte] for byte in self._decoder.decode(more, ends).encode()]

    def add(self, token: int) -> list[int]:
        """The tokens that are settled by that one."""
        if token in self._byte_of:
            return self._whole(bytes([self._byte_of[token]]), ends=False)
        return [*self._whole(b"", ends=True), token]

    def mended(self, ids: Iterable[int]) -> list[int]:
        return [each for token in ids for each in self.add(token)] + self._whole(b"", ends=True)
