"""`--record`: each request as a line of a prompt set, and its rounds as a line of another file."""

import json
import mmap
import os
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mtp_kernels.errors import MtpError

from ..prompt_files import FORMAT_VERSION, MAX_BYTES
from ..terminal import note
from .scheduler import Running

_OF_RESULT = ("token_ids", "seed", "block_size", "policy", "prefill_s", "decode_s", "backend", "dtype", "synthetic")


def _append(path: Path, line: bytes) -> None:
    """Appends a whole line or none of it. What a killed server left of one is dropped first."""
    descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        size = os.fstat(descriptor).st_size
        if size and os.pread(descriptor, 1, size - 1) != b"\n":
            with mmap.mmap(descriptor, size, access=mmap.ACCESS_READ) as content:
                size = content.rfind(b"\n") + 1
                cut_short = content[size : size + 17] == b'{"format_version"'[: len(content) - size]
                cut_short &= not _is_json(content[size:])
            if cut_short:
                os.ftruncate(descriptor, size)
            else:  # someone's own last line
                size, line = os.fstat(descriptor).st_size, b"\n" + line
        try:
            while line:
                line = line[os.write(descriptor, line) :]
        except OSError:
            with suppress(OSError):
                os.ftruncate(descriptor, size)
            raise
    finally:
        os.close(descriptor)


def _is_json(line: bytes) -> bool:
    with suppress(ValueError):
        return json.loads(line) is not None
    return False


def _line(content: dict[str, Any]) -> bytes:
    return json.dumps({"format_version": FORMAT_VERSION} | content, ensure_ascii=False).encode() + b"\n"


class Recorder:
    def __init__(self, folder: Path) -> None:
        self._folder, self._number, self._complained = folder, 1, False
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _append(folder / "rounds.jsonl", b"")
        except OSError as error:
            raise MtpError(f"cannot record to {folder}: {error.strerror}; choose another --record") from error

    def _prompt_file(self, adding: int) -> Path:
        """The first prompt file that stays small enough for `mtp-bench` to read."""
        while True:
            path = self._folder / ("prompts.jsonl" if self._number == 1 else f"prompts-{self._number}.jsonl")
            if not path.exists() or path.stat().st_size + adding < MAX_BYTES:
                return path
            self._number += 1

    def __call__(self, running: Running, outcome: str) -> None:
        job, generation = running.job, running.reply.generation
        if not running.reply.tokens:
            return
        result = generation.result()
        rounds = {"id": job.name, "choice": job.choice, "time": time.time(), "outcome": outcome}
        rounds |= {key: getattr(result, key) for key in _OF_RESULT} | asdict(generation.request.sampling)
        rounds |= {"usage": running.usage._asdict(), "rounds": [asdict(finished) for finished in generation.rounds]}
        rounds |= job.request.rules.record if job.request.rules else {}
        prompt = _line({"id": job.name, "choice": job.choice} | job.request.record)
        try:
            if job.request.record.get("prompt", "text").strip():  # a prompt set cannot hold a blank one
                _append(self._prompt_file(len(prompt)), prompt)
            _append(self._folder / "rounds.jsonl", _line(rounds))
        except OSError as error:
            if not self._complained:
                note(f"warning: cannot record to {self._folder}: {error.strerror}; requests are still answered")
            self._complained = True
