"""The bytes and the text of a file that a user wrote."""

import bz2
import contextlib
import gzip
import io
import json
import lzma
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mtp_kernels.errors import MtpError, MtpWarning
from mtp_runtime.files import refuse_lfs_pointer

from .limits import too_large


def _by_arrow(path: Path) -> Any:
    import pyarrow as pa

    return pa.input_stream(path.open("rb"), {".zst": "zstd", ".lz4": "lz4"}[path.suffix.lower()])


_UNPACKERS: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _by_arrow,
    ".lz4": _by_arrow,
}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[str, Any]]:
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX/|\.DS_Store$", name)]
            if len(names) != 1:
                raise MtpError(f"{path} holds {len(names)} files; unpack it, and name one")
            with archive.open(names[0]) as file:
                yield names[0], file
    else:
        unpacker = _UNPACKERS.get(path.suffix.lower())
        with unpacker(path) if unpacker else path.open("rb") as file:
            yield path.stem if unpacker else path.name, file


def unpacked(path: Path, limit: int) -> tuple[str, bytes]:
    """A file's name and bytes, as they are without any compression that its suffix names."""
    content = io.BytesIO()
    try:
        with path.open("rb") if path.is_file() else contextlib.nullcontext() as packed:  # a pipe can be read only once
            refuse_lfs_pointer(path, packed.read(64) if packed else b"")
        with _opened(path) as (name, file):
            while content.tell() <= limit and (piece := file.read(2**20)):
                content.write(piece)
    except (OSError, EOFError, RuntimeError, ValueError, lzma.LZMAError, zlib.error, zipfile.BadZipFile) as error:
        if cause := getattr(error, "strerror", None):
            raise MtpError(f"cannot read {path}: {cause}; check the path") from error
        raise MtpError(f"cannot unpack {path} ({error!s:.120}); check its suffix, or download it again") from error
    if content.tell() > limit:
        raise too_large(path, limit)
    return name, content.getvalue()


def decoded(content: bytes, path: Path) -> str:
    """The text, with plain line ends. Unicode is certain; Windows-1252 is a guess, so it draws a warning."""
    from bs4 import UnicodeDammit

    if not content.lstrip(b"\xef\xbb\xbf\xfe\xff\0"):  # at most a byte order mark
        return ""
    found = UnicodeDammit(content, user_encodings=[json.detect_encoding(content), "cp1252"])
    text, encoding = found.unicode_markup or "", found.original_encoding or ""
    if not encoding.startswith("utf"):
        if encoding != "cp1252" or "\0" in text:
            raise MtpError(f"{path} is not text in Unicode or Windows-1252; save it as UTF-8")
        example = re.search(r"\S{0,12}[^\0-\x7f]\S{0,12}", text)
        warnings.warn(
            f"{path} is not UTF-8, so it is read as Windows-1252, as in {example and example[0]!r}; if that is wrong, "
            "save it as UTF-8",
            MtpWarning,
            stacklevel=2,
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")
