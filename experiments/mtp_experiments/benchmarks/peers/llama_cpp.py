"""llama.cpp and ik_llama.cpp, through their own programs, each with its best flags."""

import json
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from mtp import MtpError
from mtp.settings import SAMPLING, defaults
from mtp_kernels.backends import BACKENDS

from .engines import Measurement, Task
from .processes import Finished, PeerFailed, run_program

# What its system information must list for each of our SIMD targets that the CPU has.
_FEATURES = {
    "avx2": "AVX2",
    "avx512": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "avx512_bf16": "AVX512_BF16",
    "avx_vnni": "AVX_VNNI",
    "neon": "DOTPROD",
}
_TUNING_TOKENS = 32
_RENAMED = {"temperature": "--temp", "repetition_penalty": "--repeat-penalty"}  # its other flags are ours


class Flags(NamedTuple):
    repack: bool
    flash_attention: bool


class Speeds(NamedTuple):
    prefill: float
    plain: float
    version: str | None
    huge_share: float | None


class LlamaCpp:
    name, flag = "llama.cpp", "--llama-cpp"
    completes, speculates = "llama-completion", "llama-speculative-simple"
    once: Sequence[str] = ("-no-cnv", "-v")  # for the program that completes

    def __init__(self, folder: Path, drafts: bool) -> None:
        self.folder, self.drafts = folder, drafts
        self._decoding = self._prefill = Flags(True, True)
        self._huge_share: float | None = None

    @classmethod
    def on_path(cls) -> Path | None:
        found = shutil.which("llama-bench")
        return Path(found).parent if found else None

    @classmethod
    def within(cls, folder: Path, drafts: bool) -> Self:
        places = (folder / "bin", folder / "build/bin")
        folder = next((place for place in places if (place / "llama-bench").exists()), folder)
        for program in ("llama-bench", cls.completes, *[cls.speculates] * drafts):
            if not (folder / program).is_file():
                raise MtpError(f"{folder} has no {program}; build it in {cls.name}, and pass that folder to {cls.flag}")
        return cls(folder.absolute(), drafts)

    def _run(self, program: str, task: Task, *flags: object, watch: bool = False) -> Finished:
        on_cpu = [] if BACKENDS[task.backend].uses_gpu and task.device != "cpu" else ["-ngl", 0]
        return run_program([self.folder / program, "-m", task.model, "-t", task.threads, *on_cpu, *flags], watch=watch)

    def missing_features(self, task: Task, targets: Sequence[str]) -> list[str]:
        """The CPU's vector instructions that this build does not use."""
        done = self._run(self.completes, task, "-p", "a", "-n", 1, "-c", 256, *self.once)
        listed = re.findall(r"(\w+) = 1\b", "".join(re.findall(r"system_info:.*", done.stderr)))
        wanted = [target for target in targets if target != "avx_vnni" or "avx512_vnni" not in targets]
        return [_FEATURES[target] for target in wanted if target in _FEATURES and _FEATURES[target] not in listed]

    def _bench_flags(self, flags: Flags) -> str:
        """Its weights are read into memory, as mapped ones would be in small pages."""
        return f"-lm none --repack {flags.repack:d} -fa {'on' if flags.flash_attention else 'off'} --no-warmup"

    def _bench(self, task: Task, flags: Flags, watch: bool = False) -> Speeds:
        sizes = ["-p", f"16,{task.prefill_tokens}", "-n", task.max_tokens]  # a short prompt is the warm-up
        done = self._run(
            "llama-bench", task, *self._bench_flags(flags).split(), *sizes, "-r", 1, "-o", "json", watch=watch
        )
        try:
            *_, prefill, plain = json.loads(done.stdout)
            return Speeds(prefill["avg_ts"], plain["avg_ts"], plain.get("build_commit"), done.memory.huge_share)
        except (ValueError, KeyError, TypeError) as error:
            raise PeerFailed("llama-bench printed no timing") from error

    def tune(self, task: Task) -> None:
        """Tries repacking, then flash attention beside each best choice of that, for decoding and for prefill."""
        short = replace(task, max_tokens=min(task.max_tokens, _TUNING_TOKENS))
        tried = {flags: self._bench(short, flags, watch=True) for flags in (Flags(True, True), Flags(False, True))}

        def best() -> tuple[Flags, Flags]:
            return max(tried, key=lambda f: tried[f].plain), max(tried, key=lambda f: tried[f].prefill)

        for flags in {Flags(flags.repack, False) for flags in best()}:
            tried[flags] = self._bench(short, flags, watch=True)
        self._decoding, self._prefill = best()
        self._huge_share = tried[self._decoding].huge_share

    def _request(self, task: Task) -> list[object]:
        context = len(task.prompt_ids) + task.max_tokens + 64
        flags = ["-p", task.prompt, "--no-escape", "-n", task.max_tokens, "-c", context, "--ignore-eos"]
        if not task.sampling:
            return [*flags, "--temp", 0]
        for name, value in (defaults(SAMPLING) | dict(task.sampling)).items():  # its own defaults cut the distribution
            flags += [_RENAMED.get(name, SAMPLING[name].flag), value]
        return [*flags, "--seed", 0, "--repeat-last-n", context]

    def _speculate(self, task: Task, drafts: int) -> dict[str, Any]:
        flags = ["-lm", "none", "--repack" if self._decoding.repack else "--no-repack", *self._request(task)]
        flags += ["-fa", "on" if self._decoding.flash_attention else "off"]
        flags += ["--spec-type", "draft-mtp", "--spec-draft-n-max", drafts, "--spec-draft-threads", task.threads]
        flags += ["--spec-draft-model", task.head] if task.head else []
        pattern = r"decoded +(\d+) tokens in +([\d.]+) s.*n_drafted += (\d+).*n_accept += (\d+)"
        found = re.search(pattern, self._run(self.speculates, task, *flags).stderr, re.DOTALL)
        if not found or not float(found[2]):
            raise PeerFailed(f"{self.speculates} printed no timing")
        return {"tok_s": int(found[1]) / float(found[2]), "drafted": int(found[3]), "accepted": int(found[4])}

    def measure(self, task: Task) -> Measurement:
        result: Measurement = {"decode": {str(n): self._speculate(task, n) for n in task.drafts if n}}
        if 0 in task.drafts:
            if self._prefill == self._decoding:
                plain = prefill = self._bench(task, self._decoding)
            else:
                plain = self._bench(replace(task, prefill_tokens=1), self._decoding)
                prefill = self._bench(replace(task, max_tokens=1), self._prefill)
            result["decode"]["0"] = {"tok_s": plain.plain}
            result |= {"prefill_tok_s": prefill.prefill, "version": plain.version, "huge_page_share": self._huge_share}
            result["flags"] = {"decode": self._bench_flags(self._decoding), "prefill": self._bench_flags(self._prefill)}
        return result


class IkLlamaCpp(LlamaCpp):
    name, flag = "ik_llama.cpp", "--ik-llama-cpp"
    completes, speculates = "llama-cli", "llama-spec-bench"
    once = ()

    @classmethod
    def on_path(cls) -> Path | None:
        """Nothing, as its programs have llama.cpp's names."""
        return None

    def _bench_flags(self, flags: Flags) -> str:
        return f"-mmp 0 -rtr {flags.repack:d} -fa {flags.flash_attention:d}"

    def _speculate(self, task: Task, drafts: int) -> dict[str, Any]:
        flags = ["--no-mmap", *["-rtr"] * self._decoding.repack, *self._request(task)]
        flags += ["-fa", "on" if self._decoding.flash_attention else "off", "--output-format", "jsonl"]
        flags += ["--in-prefix", ""]  # or it would apply the chat template again
        flags += ["--spec-type", f"mtp:n_max={drafts},p_min=0.0", *(["-md", task.head] if task.head else [])]
        try:
            summary = json.loads(self._run(self.speculates, task, *flags).stdout.splitlines()[-1])
            counts = summary["speculative"]
            if summary["failures"] or not summary["decode_tps"]:
                raise PeerFailed(f"{self.speculates} could not decode")
            return {
                "tok_s": summary["decode_tps"],
                "drafted": counts["draft_tokens"],
                "accepted": counts["accepted_tokens"],
            }
        except (ValueError, LookupError, TypeError) as error:
            raise PeerFailed(f"{self.speculates} printed no timing") from error
