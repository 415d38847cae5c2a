"""How each engine is asked for a measurement. Every one runs in a process of its own."""

import json
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol

from mtp import MtpError
from mtp_kernels.backends import BACKENDS

OURS = "mtp-bench"
# What llama.cpp's system information must list for each of our SIMD targets that the CPU has.
_FEATURES = {"avx2": "AVX2", "avx512": "AVX512", "avx512_vnni": "AVX512_VNNI", "neon": "DOTPROD"}

# {"decode": {drafts: {"tok_s", "drafted", "accepted", ...}}, "prefill_tok_s", ...}, with drafts as text.
Measurement = dict[str, Any]


class PeerFailed(Exception):
    """One line on why a peer gave no figure."""


@dataclass(frozen=True)
class Task:
    model: str
    head: str | None
    backend: str
    threads: int
    max_tokens: int
    prefill_tokens: int  # 0 skips it
    drafts: Sequence[int] = ()  # the draft counts to time; 0 is plain decoding
    prompt: str = ""
    prompt_ids: Sequence[int] = ()


class Engine(Protocol):
    name: str
    drafts: bool

    def measure(self, task: Task) -> Measurement: ...


def _output(line: Sequence[object], given: str = "") -> subprocess.CompletedProcess[str]:
    try:
        done = subprocess.run(list(map(str, line)), input=given, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise PeerFailed(f"cannot run {line[0]}: {error.strerror}") from error
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        raise PeerFailed(next((text for text in reversed(lines) if "error" in text.lower()), lines[-1])[:200])
    return done


@dataclass
class PythonEngine:
    name: str
    drafts: bool

    def measure(self, task: Task) -> Measurement:
        request = json.dumps({"engine": self.name, "started": time.time(), **asdict(task)})
        return dict(
            json.loads(_output([sys.executable, "-P", "-m", f"{__package__}.worker"], request).stdout.splitlines()[-1])
        )


@dataclass
class LlamaCpp:
    folder: Path
    drafts: bool
    name: str = "llama.cpp"

    @classmethod
    def find(cls, folder: Path | None, drafts: bool) -> "LlamaCpp | None":
        on_path = shutil.which("llama-bench")
        folder = folder or (Path(on_path).parent if on_path else None)
        if folder is None:
            return None
        folder = next(
            (place for place in (folder / "bin", folder / "build/bin") if (place / "llama-bench").exists()), folder
        )
        for program in ("llama-bench", "llama-completion", *["llama-speculative-simple"] * drafts):
            if not (folder / program).is_file():
                raise MtpError(f"{folder} has no {program}; build it as docs/performance.md says, and pass --llama-cpp")
        return cls(folder.absolute(), drafts)

    def _flags(self, task: Task) -> list[object]:
        return ["-m", task.model, "-t", task.threads, *([] if BACKENDS[task.backend].uses_gpu else ["-ngl", 0])]

    def missing_features(self, task: Task, targets: Sequence[str]) -> list[str]:
        """The CPU's vector instructions that this build does not use."""
        done = _output(
            [self.folder / "llama-completion", *self._flags(task), "-p", "a", "-n", 1, "-c", 256, "-no-cnv", "-v"]
        )
        listed = re.findall(r"(\w+) = 1\b", "".join(re.findall(r"system_info:.*", done.stderr)))
        return [_FEATURES[target] for target in targets if target in _FEATURES and _FEATURES[target] not in listed]

    def _speculate(self, task: Task, drafts: int) -> dict[str, Any]:
        context = len(task.prompt_ids) + task.max_tokens + 64
        flags = ["-p", task.prompt, "--no-escape", "-n", task.max_tokens, "-c", context, "--temp", 0, "--ignore-eos"]
        flags += ["--spec-type", "draft-mtp", "--spec-draft-n-max", drafts, "--spec-draft-threads", task.threads]
        flags += ["--spec-draft-model", task.head] if task.head else []
        log = _output([self.folder / "llama-speculative-simple", *self._flags(task), *flags]).stderr
        found = re.search(
            r"decoded +(\d+) tokens in +([\d.]+) s.*n_drafted += (\d+).*n_accept += (\d+)", log, re.DOTALL
        )
        if not found or not float(found[2]):
            raise PeerFailed("llama-speculative-simple printed no timing")
        return {"tok_s": int(found[1]) / float(found[2]), "drafted": int(found[3]), "accepted": int(found[4])}

    def measure(self, task: Task) -> Measurement:
        result: Measurement = {"decode": {str(n): self._speculate(task, n) for n in task.drafts if n}}
        if 0 in task.drafts:  # a short prompt comes first, as the warm-up
            flags = ["-p", f"16,{task.prefill_tokens}", "-n", task.max_tokens, "-r", 1, "--no-warmup", "-o", "json"]
            try:
                *_, prefill, plain = json.loads(
                    _output([self.folder / "llama-bench", *self._flags(task), *flags]).stdout
                )
                result["decode"]["0"] = {"tok_s": plain["avg_ts"]}
                result |= {"prefill_tok_s": prefill["avg_ts"], "version": plain.get("build_commit")}
            except (ValueError, KeyError, TypeError) as error:
                raise PeerFailed("llama-bench printed no timing") from error
        return result
