"""Reading users' small files, and writing so that a failure leaves nothing behind."""

import glob
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from mtp_kernels.errors import MtpError

_MAX_TEXT_BYTES = 2**27


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise MtpError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in that repository")


def read_text(path: Path, limit: int = _MAX_TEXT_BYTES) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise MtpError(f"cannot read {path}: {error.strerror}; check the path") from error
    if len(content) > limit:
        size = f"{limit // 2**20} MiB" if limit >= 2**20 else f"{limit // 2**10} KiB"
        raise MtpError(f"{path} is over {size}; check that it is the right file")
    refuse_lfs_pointer(path, content)
    try:
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise MtpError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from error


def unfenced(text: str) -> str:
    """The text without a Markdown code fence that was pasted along with it. Lines keep their numbers."""
    found = re.fullmatch(r"(\s*)```\w* *(\n.*\n)```\s*", text, re.DOTALL) if text.lstrip().startswith("```") else None
    return found[1] + found[2] if found else text


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise MtpError(f"{path} is not valid JSON ({error}); repair it or download it again") from error
    if not isinstance(content, dict):
        raise MtpError(f"{path} should hold a JSON object; repair it or download it again")
    return content


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _claim(scratch: Path) -> AbstractContextManager[object]:
    """Locks a scratch folder, or raises OSError. The system lets go if this process is killed."""
    import filelock

    return filelock.FileLock(scratch / ".lock", blocking=False)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path. What is written there takes `path`'s place, unless the block fails.

    It first removes what a killed process left of the same path.
    """
    prefix = f".{path.name}.partial-"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        for leftover in path.parent.glob(f"{glob.escape(prefix)}*/"):
            with suppress(OSError), _claim(leftover):
                shutil.rmtree(leftover)
        with ExitStack() as stack:
            scratch = Path(tempfile.mkdtemp(prefix=prefix, dir=path.parent))
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            with suppress(OSError):  # some network file systems have no locks
                stack.enter_context(_claim(scratch))
            yield scratch / path.name
            (scratch / path.name).replace(path)
    except OSError as error:
        culprit = f" ({error.filename})" if error.filename and ".partial-" not in str(error.filename) else ""
        raise MtpError(f"cannot write {path}: {error.strerror}{culprit}; check free space and permissions") from error


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise MtpError(f"{path} already exists and will not be overwritten; choose another name or remove it")


@contextmanager
def creating(path: Path) -> Iterator[Path]:
    """As `replacing`, for a file or folder that must not exist yet."""
    refuse_existing(path)
    with replacing(path) as scratch:
        yield scratch
        refuse_existing(path)
