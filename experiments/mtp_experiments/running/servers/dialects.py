"""What each engine takes in a request, and where its reply has the counts and times."""

import math
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from mtp.settings import SAMPLING

from ...planning.arms import Arm
from .client import Client, Json, ServerError


def part(content: Any, *keys: str) -> Json:
    """The object under those keys, or an empty one."""
    for key in keys:
        content = content.get(key) if isinstance(content, dict) else None
    return content if isinstance(content, dict) else {}


def number(value: Any, scale: float = 1) -> float | None:
    if value is not None and (type(value) not in (int, float) or not 0 <= value < 2**40):
        raise ServerError(f"the server reported {value!r:.40} where a number belongs")
    return None if value is None else value * scale


def count(value: Any) -> int | None:
    return None if (found := number(value)) is None else int(found)


def _listed(values: Any) -> list[Any]:
    return values if isinstance(values, list) else []


def counts(values: Any) -> list[int] | None:
    return [count(value) or 0 for value in values] if isinstance(values, list) else None


def _survivors(histogram: Any) -> list[int] | None:
    """From the rounds that accepted exactly j drafts, to those that accepted i or more, from 1."""
    exactly = counts(histogram)
    return [sum(exactly[depth:]) for depth in range(1, len(exactly))] if exactly else None


@dataclass
class Reported:
    """What a server said of one answer, in our terms. None is what it did not say."""

    drafted: int | None = None
    accepted: int | None = None
    drafting_rounds: int | None = None  # those that had a draft
    accepted_at: list[int] | None = None  # by depth
    decode_s: float | None = None  # from the first token to the last
    prefill_s: float | None = None
    cached: int | None = None
    block_size: int | None = None  # that it says it used


class Dialect:
    """Any server with OpenAI's routes. It is sent no setting that it may not know, unless the sweep changes one."""

    name = "openai"
    takes_depth = False  # with each request
    counters: str | None = None  # the prefix of its Prometheus counters of drafts
    headers: ClassVar[Mapping[str, str]] = {}
    _renamed: ClassVar[Mapping[str, str]] = {}
    _knows_all_settings = False

    def fields(self, arm: Arm) -> Json:
        """Beyond the prompt, its length and the seed. A server's own defaults must not stand in for ours."""
        sent = (k for k, s in SAMPLING.items() if self._knows_all_settings or getattr(arm, k) != s.default)
        fields = {self._renamed.get(key, key): getattr(arm, key) for key in ("temperature", "top_p", *sent)}
        return fields | {"stream_options": {"include_usage": True}} | ({"ignore_eos": True} if arm.ignore_eos else {})

    def read(self, ending: Json, tokens: int) -> Reported:
        """From the last value of each key in the stream."""
        return Reported()


class Ours(Dialect):
    name, takes_depth, _knows_all_settings = "mtp", True, True

    def fields(self, arm: Arm) -> Json:
        size = "auto" if arm.policy == "auto" else arm.block_size
        return super().fields(arm) | {"block_size": size, "cache_prompt": False, "return_rounds": True}

    def read(self, ending: Json, tokens: int) -> Reported:
        own = part(ending, "mtp")
        drafted, accepted = counts(own.get("round_drafted")), counts(own.get("round_accepted"))
        if drafted is None or accepted is None or len(drafted) != len(accepted):
            raise ServerError("the server's answer has no rounds; update it, or set its dialect to openai")
        return Reported(
            sum(drafted),
            sum(accepted),
            sum(map(bool, drafted)),
            decode_s=number(own.get("decode_s")),
            prefill_s=number(own.get("prefill_s")),
            block_size=count(own.get("block_size")),
        )


class _Timings(Dialect):
    """Those with llama-server's `timings`, which leave the drafts out when there were none."""

    def read(self, ending: Json, tokens: int) -> Reported:
        if not (timings := part(ending, "timings")):
            return Reported()
        return Reported(
            count(timings.get("draft_n")) or 0,
            count(timings.get("draft_n_accepted")) or 0,
            decode_s=number(timings.get("predicted_ms"), 1e-3),
            prefill_s=number(timings.get("prompt_ms"), 1e-3),
            cached=count(timings.get("cache_n")),
        )


class LlamaCpp(_Timings):
    name, _knows_all_settings = "llama.cpp", True
    counters: str | None = "llamacpp"
    _renamed: ClassVar[Mapping[str, str]] = {"repetition_penalty": "repeat_penalty"}

    def fields(self, arm: Arm) -> Json:
        return super().fields(arm) | {"cache_prompt": False, "timings_per_token": True}


class IkLlamaCpp(LlamaCpp):
    name, takes_depth, counters = "ik_llama.cpp", True, None

    def fields(self, arm: Arm) -> Json:
        return super().fields(arm) | {"speculative.n_max": arm.block_size - 1}

    def read(self, ending: Json, tokens: int) -> Reported:
        found, timings = super().read(ending, tokens), part(ending, "timings")
        if depths := sorted(
            map(part, _listed(timings.get("draft_by_depth"))), key=lambda d: count(d.get("depth")) or 0
        ):
            found.drafting_rounds = count(depths[0].get("draft_n"))
            found.accepted_at = counts([depth.get("draft_n_accepted") for depth in depths])
        read, whole = count(timings.get("prompt_n")), count(part(ending, "usage").get("prompt_tokens"))
        found.cached = None if read is None or whole is None else max(0, whole - read)
        return found


class MlxVlm(_Timings):
    name = "mlx-vlm"

    def read(self, ending: Json, tokens: int) -> Reported:
        found, timings = super().read(ending, tokens), part(ending, "timings")
        found.drafting_rounds = count(timings.get("draft_rounds"))
        rate = number(timings.get("predicted_per_second"))  # its predicted_ms is made from this
        found.decode_s = (tokens - 1) / rate if rate else None
        return found


class Mtplx(_Timings):
    name, takes_depth = "mtplx", True
    headers: ClassVar[Mapping[str, str]] = {"X-MTPLX-Cache-Mode": "bypass"}

    def fields(self, arm: Arm) -> Json:
        return super().fields(arm) | ({"depth": arm.block_size - 1} if arm.drafter else {"generation_mode": "ar"})

    def read(self, ending: Json, tokens: int) -> Reported:
        found, stats = super().read(ending, tokens), part(ending, "mtplx_stats")
        found.cached = count(stats.get("cached_tokens"))
        found.decode_s = number(stats.get("decode_elapsed_s")) or found.decode_s
        if found.drafted:
            depth = count(stats.get("mtp_depth"))
            found.block_size = None if depth is None else depth + 1
            found.drafting_rounds = count(stats.get("verify_calls"))
            found.accepted_at = counts(stats.get("accepted_by_depth"))
        return found


class Vllm(Dialect):
    name, counters, _knows_all_settings = "vllm", "vllm", True

    def fields(self, arm: Arm) -> Json:
        usage = {"include_usage": True, "continuous_usage_stats": True}
        return super().fields(arm) | {"stream_options": usage, "cache_salt": secrets.token_hex(16)}

    def read(self, ending: Json, tokens: int) -> Reported:
        times, drafts = part(ending, "metrics"), part(ending, "metrics", "speculative_decoding")
        return Reported(
            count(drafts.get("num_draft_tokens")),
            count(drafts.get("num_accepted_draft_tokens")),
            count(drafts.get("num_spec_steps")),
            _survivors(drafts.get("acceptance_histogram")),
            number(times.get("mean_itl_ms"), 1e-3 * (tokens - 1)),
            number(times.get("time_to_first_token_ms"), 1e-3),
        )


class Sglang(Dialect):
    name, _knows_all_settings = "sglang", True

    def fields(self, arm: Arm) -> Json:
        return super().fields(arm) | {"top_k": arm.top_k or -1, "return_spec_tokens_details": True}

    def read(self, ending: Json, tokens: int) -> Reported:
        drafts = part(ending, "sglext", "spec_tokens_details")
        return Reported(
            count(drafts.get("spec_num_proposed_drafts")),
            count(drafts.get("spec_num_correct_drafts")),
            count(drafts.get("spec_verify_ct")),
            _survivors(drafts.get("spec_correct_drafts_histogram")),
        )


DIALECTS = {kind.name: kind() for kind in (Dialect, Ours, LlamaCpp, IkLlamaCpp, MlxVlm, Mtplx, Vllm, Sglang)}
_OWNERS = {"mtp-bench": "mtp", "llamacpp": "llama.cpp", "vllm": "vllm", "sglang": "sglang", "mtplx": "mtplx"}


def dialect_of(client: Client, card: Json) -> Dialect:
    """From its first model's card. ik_llama.cpp has llama.cpp's name there, and its own /props."""
    name = _OWNERS.get(str(card.get("owned_by")), "openai")
    return DIALECTS["ik_llama.cpp" if name == "llama.cpp" and "system_prompt" in client.get_json("/props") else name]


def refined(dialect: Dialect, ending: Json) -> Dialect:
    """The dialect of a server whose card did not tell, from a reply."""
    if dialect.name != "openai" or not (timings := part(ending, "timings")):
        return dialect
    return DIALECTS["mtplx" if "mtplx_stats" in ending else "mlx-vlm" if "peak_memory" in timings else "llama.cpp"]


def read_counters(text: str, prefix: str) -> dict[tuple[str, int], float]:
    """The counters of drafts in a /metrics page, by name and position, summed over their other labels."""
    found: dict[tuple[str, int], float] = {}
    line = rf"^{prefix}:spec_decode_num_(\w+)_total(\{{.*\}})? +(\d+(?:\.\d*)?(?:e\+?\d+)?)"
    for name, labels, value in re.findall(line, text, re.MULTILINE):
        position = re.search(r'position="(\d{1,3})"', labels)
        key = (name, int(position[1]) if position else 0)
        found[key] = found.get(key, 0) + float(value)
    return {key: value for key, value in found.items() if math.isfinite(value)}
