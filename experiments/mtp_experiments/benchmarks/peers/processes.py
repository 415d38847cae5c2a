"""Runs an engine's program, and sees how much of its memory is in huge pages."""

import contextlib
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

HUGE_PAGES = "glibc.malloc.hugetlb=1"  # makes glibc ask for them; page size alone moves decoding by a fifth


class PeerFailed(Exception):
    """One line on why a peer gave no figure."""


class Memory(NamedTuple):
    resident: int = 0
    huge_share: float | None = None


class Finished(NamedTuple):
    stdout: str
    stderr: str
    memory: Memory  # at its largest, if it was watched


def memory_of(process: int) -> Memory:
    """What Linux says of a process. Elsewhere, nothing is known."""
    with contextlib.suppress(OSError, KeyError, ZeroDivisionError):
        text = Path(f"/proc/{process}/smaps_rollup").read_text()
        sizes = {name: int(size) for name, size in re.findall(r"(\w+): +(\d+) kB", text)}
        return Memory(sizes["Rss"], (sizes["AnonHugePages"] + sizes.get("FilePmdMapped", 0)) / sizes["Rss"])
    return Memory()


def run_program(line: Sequence[object], given: str = "", *, huge_pages: bool = True, watch: bool = False) -> Finished:
    """Runs it to its end. Watching its memory takes some of its time, so a run that is reported is not watched."""
    tunables = ":".join(filter(None, [os.environ.get("GLIBC_TUNABLES"), HUGE_PAGES]))
    environment, pipe = os.environ | {"GLIBC_TUNABLES": tunables} if huge_pages else None, subprocess.PIPE
    try:
        process = subprocess.Popen(
            list(map(str, line)), stdin=pipe, stdout=pipe, stderr=pipe, text=True, errors="replace", env=environment
        )
    except OSError as error:
        raise PeerFailed(f"cannot run {line[0]}: {error.strerror}") from error
    memory, output, unsent = Memory(), None, given
    with process:
        try:
            while output is None:
                try:
                    output = process.communicate(unsent, timeout=1 if watch else None)
                except subprocess.TimeoutExpired:
                    memory, unsent = max(memory_of(process.pid), memory, key=lambda seen: seen.resident), ""
        finally:
            process.kill()
    if process.returncode:
        lines = output[1].strip().splitlines() or [f"exit status {process.returncode}"]
        raise PeerFailed(next((text for text in reversed(lines) if "error" in text.lower()), lines[-1])[:200])
    return Finished(*output, memory)
