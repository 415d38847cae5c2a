"""A run's files. Each appears whole or not at all, and none is a pickle."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
from numpy.typing import NDArray

from mtp_kernels.errors import MtpError
from mtp_runtime.files import read_json, replacing, write_json
from mtp_runtime.read.safetensors_file import DTYPES, Entry, map_tensors, read_header
from mtp_runtime.write.safetensors_stream import write_safetensors

FORMAT_VERSION = 1
_CODES = {dtype: code for code, dtype in DTYPES.items()}
Arrays = Mapping[str, NDArray[Any]]


def save_json(path: Path, content: Any) -> None:
    with replacing(path) as scratch:
        write_json(scratch, content)


def save_arrays(path: Path, arrays: Arrays, facts: Mapping[str, Any], library: str = "mlx") -> None:
    entries = {name: Entry(_CODES[array.dtype], array.shape, 0) for name, array in arrays.items()}
    metadata = {"format": library, "mtp_bench": json.dumps({"format_version": FORMAT_VERSION, **facts})}
    with replacing(path) as scratch:
        write_safetensors(scratch, entries, metadata, arrays.values())


def _refuse_other_version(path: Path, content: Mapping[str, Any]) -> None:
    if (version := content.get("format_version")) != FORMAT_VERSION:
        raise MtpError(f"{path} has format version {version!r:.20}, not {FORMAT_VERSION}; upgrade mtp-bench")


@contextmanager
def loading(path: Path) -> Iterator[tuple[Arrays, dict[str, Any]]]:
    """Yields the mapped arrays and the facts. What the block finds missing or misshapen is reported as damage."""
    damaged = MtpError(f"{path} is damaged; remove it, and its work will be done again")
    try:
        metadata, arrays = read_header(path).metadata or {}, map_tensors(path)
    except MtpError as error:
        raise damaged from error
    try:
        facts = json.loads(metadata["mtp_bench"])
        _refuse_other_version(path, facts)
        yield arrays, facts
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        raise damaged from error


def is_claimed(folder: Path) -> bool:
    """Whether a run has used the folder."""
    return (folder / ".lock").exists()


def stored_settings(folder: Path) -> dict[str, Any]:
    """Those that the folder's contents were made with; nothing if it has no contents."""
    return read_json(folder / "settings.json", optional=True) if any(folder.glob("*.safetensors")) else {}


@contextmanager
def claiming(folder: Path, settings: Mapping[str, Any], flag: str) -> Iterator[None]:
    """Holds a folder that is new or was made with the same settings, and keeps other processes out of it."""
    manifest = folder / "settings.json"
    if folder.exists() and not (folder.is_dir() and (is_claimed(folder) or not any(folder.iterdir()))):
        raise MtpError(f"{folder} exists and is not from `mtp train-head`; choose another {flag}")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / ".lock", blocking=False, preserve_lock_file=True).acquire()
    except filelock.Timeout:
        raise MtpError(f"another run is using {folder}; wait for it, or choose another {flag}") from None
    with held:
        if manifest.exists():
            stored = read_json(manifest)
            _refuse_other_version(manifest, stored)
            # With nothing stored yet, there is nothing for new settings to mix with.
            changed = [name for name, value in settings.items() if stored.get(name) != value]
            if changed and any(folder.rglob("*.safetensors")):
                raise MtpError(
                    f"{folder} was made with other settings ({', '.join(changed)}); "
                    f"repeat those to resume, or choose another {flag}"
                )
        for leftover in folder.glob(".*.partial-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        save_json(manifest, {"format_version": FORMAT_VERSION, **settings})
        yield
