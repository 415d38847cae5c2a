"""From trials to one row per arm."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mtp import MtpError, MtpWarning
from mtp.engine.profile import profile_rows
from mtp_kernels.ops import Cost

from ..axes import ARM_SETTINGS
from ..planning.arms import block_text
from ..planning.names import LOSSY
from ..storage.columns import KEY, PROFILED, with_baselines
from ..storage.migrations import upgraded
from . import progress
from .costs import study_costs, study_of
from .groups import groups_of
from .own_text import own_text_figures
from .progress import WINDOW, Columns
from .rounds import acceptance_figures, rounds_of
from .served import latency_figures
from .statistics import mean_over_prompts, paired_ratio

_ARM = ["arm_index", "arm", "model"]
_SETTINGS = ("model", "dtype", "arm", "baseline", "family", *ARM_SETTINGS)
_USED = (
    *("prompt_index", "repeat", "token_ids", "round_drafted", "round_accepted", "round_s", "dropped", "synthetic"),
    *("decode_s", "decode_tok_s", "prefill_s", "repeated_4grams", "all_4grams", "peak_rss_mb", "peak_mlx_mb"),
    *("companion_tokens", "expert_hits", "expert_misses", "expert_bytes", "expert_wait_s", "expert_foreseen"),
    *("quality_tokens", "kl", "top1_agreement", "token_regret", "token_probability", "token_draft_probability"),
    *("token_budget_kl", "token_budget_same", "routing"),
    *("baseline_tok_s", "same_as_baseline", "apart_from_baseline", "score", "baseline_score", "memory_lost"),
    *("rounds", "drafted", "accepted", "round_judged", "drafting_rounds", "accepted_at", "completion_tokens"),
    *("progress_tokens", "progress_s", "progress_rounds", "cached_tokens", "server_tok_s", "remarks"),
    *("load_ttft_s", "load_tpot_s", "load_tokens", "load_s"),
)
_FACTS = (
    *("kv_type_used", "expert_slots", "quality_reference", "lossy", "own_depth"),
    *("server_dialect", "server_model", "server_version", "server_note"),
)
_WHOLE = ("threads", "context_length", "expert_slots", "tree_nodes", "draft_bits")


def plain(value: Any) -> Any:
    """The value as JSON takes it."""
    value = value.item() if isinstance(value, np.generic) else value
    return None if value is None or value is pd.NA or value != value else value


def checked(trials: pd.DataFrame) -> pd.DataFrame:
    if not isinstance(trials, pd.DataFrame) or "round_accepted" not in trials:
        raise MtpError(
            "these are not a sweep's trials; pass the frame from run_sweep or read_trials, or some of its rows"
        )
    trials = upgraded(trials).reset_index(drop=True)
    attempt = trials.groupby(["model", *KEY]).cumcount()
    if attempt.any():  # several runs, joined end to end
        settings = [name for name in _SETTINGS if name not in ("model", "arm", "baseline", "family")]
        if (trials[trials.status == "ok"].groupby(["model", "arm"])[settings].nunique(dropna=False) > 1).any(axis=None):
            raise MtpError("these trials join runs with different settings; summarize each, or pair them with compare")
        trials = trials.assign(repeat=trials.repeat + attempt * (trials.repeat.max() + 1))  # as further repeats
    return with_baselines(_marked(trials))


def _marked(trials: pd.DataFrame) -> pd.DataFrame:
    """Puts the mark of a lossy arm in its name, where only its server's answers told of it."""
    lossy = trials[trials.lossy.eq(True)].drop_duplicates("arm")
    unmarked = [(arm, family) for arm, family in zip(lossy.arm, lossy.family, strict=True) if LOSSY not in family]
    if not (names := {arm: f"{family}, {LOSSY}{arm.removeprefix(family)}" for arm, family in unmarked}):
        return trials
    trials = trials.assign(family=trials.family.mask(trials.arm.isin(names), trials.family + f", {LOSSY}"))
    return trials.replace(dict.fromkeys(("arm", "baseline", "rival"), names))


def counted(trials: pd.DataFrame) -> pd.DataFrame:
    return trials[trials.excluded.isna()]


def profile_of(trials: pd.DataFrame, bandwidth: float) -> list[dict[str, Any]]:
    phases = [phase for phase in PROFILED if trials[f"phase_{phase}_s"].notna().any()]
    costs = {p: Cost(float(trials[f"phase_{p}_s"].sum()), int(trials[f"phase_{p}_bytes"].sum())) for p in phases}
    return profile_rows(costs, int((trials.token_ids.map(len) - 1 + trials.companion_tokens).sum()), bandwidth)


def _largest(values: NDArray[Any]) -> float | None:
    return plain(np.fmax.reduce(values.astype(float), initial=np.nan))  # type: ignore[no-any-return]


def _share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def _streaming(own: Columns, decoded: int) -> dict[str, float | None]:
    hits, misses, read, wait_s, foreseen = (
        np.nansum(own[f"expert_{n}"].astype(float)) for n in ("hits", "misses", "bytes", "wait_s", "foreseen")
    )
    figures = {"expert_hit_rate": _share(hits, hits + misses), "expert_mb_per_token": _share(read / 1e6, decoded)}
    figures |= {"expert_wait_share": _share(wait_s, own["decode_s"].sum())}
    figures |= {"expert_foreseen_share": _share(foreseen, misses)}
    recorded = any(isinstance(cell, bytes) for cell in own["routing"])
    return (figures if hits + misses else dict.fromkeys(figures)) | {"routing_recorded": recorded}


def _quality(own: Columns) -> dict[str, Any]:
    tokens = own["quality_tokens"].astype(float)
    means = {name: np.nansum(tokens * own[name].astype(float)) for name in ("kl", "top1_agreement")}
    figures = {"quality_tokens": int(np.nansum(tokens))} | {n: _share(v, np.nansum(tokens)) for n, v in means.items()}
    return figures | {"kl_ci": mean_over_prompts(own["kl"], own["prompt_index"], 0)[1]} | own_text_figures(own)


def _scores(own: Columns, is_baseline: bool) -> dict[str, Any]:
    scores, prompts = own["score"].astype(float), own["prompt_index"]
    is_share = not ((scores < 0) | (scores > 1)).any()  # a user's score may have any range
    figures: dict[str, Any] = {"scored": int(np.isfinite(scores).sum())}
    figures["score"], figures["score_ci"] = mean_over_prompts(scores, prompts, *(0, 1) * is_share)
    if is_share and figures["score_ci"] and figures["score"] in (0, 1):  # no spread, so the exact binomial bound
        bound = 0.025 ** (1 / len(set(prompts[np.isfinite(scores)])))
        figures["score_ci"] = [bound, 1.0] if figures["score"] else [0.0, 1 - bound]
    change = mean_over_prompts(scores - own["baseline_score"], prompts, *(-1, 1) * is_share)
    figures["score_change"], figures["score_change_ci"] = (None, None) if is_baseline else change
    return figures


def _figures(own: Columns, depth: int, is_paired: bool) -> dict[str, Any]:
    plain_tok_s = own["baseline_tok_s"] if is_paired else np.nan * own["baseline_tok_s"]
    speedup, interval, over = paired_ratio(own["decode_tok_s"], plain_tok_s, own["prompt_index"], own["repeat"])
    seconds, fourgrams, count = own["decode_s"].sum(), own["all_4grams"].sum(), len(own["decode_s"])
    served = own["completion_tokens"].astype(float)
    tokens = int(np.where(np.isnan(served), list(map(len, own["token_ids"])), served).sum())
    decoded = tokens - count + int(own["companion_tokens"].sum())
    windows = progress.along(own, WINDOW) if tokens > WINDOW and _is_long(own) else {"tok_s": [], "length": []}
    return {
        "trials": count,
        "tokens": tokens,
        "decode_tok_s": _share(decoded, seconds),
        "speedup": speedup,
        "speedup_ci": interval,
        "speedup_ci_over": over,
        "timed_apart": int(np.nansum(own["apart_from_baseline"])),
        "unpaired": int(np.isnan(plain_tok_s).sum()),
        "memory_lost": int(np.nansum(own["memory_lost"].astype(float))),
        **acceptance_figures(own, depth),
        "identical": mean_over_prompts(own["same_as_baseline"], own["prompt_index"])[0] if is_paired else None,
        "repeated_4grams": float(own["repeated_4grams"].sum() / fourgrams) if fourgrams else None,
        "tok_s_by_1000": windows["tok_s"],
        "length_by_1000": windows["length"],
        "prefill_s": plain(own["prefill_s"].astype(float).mean()) if count else None,
        "peak_rss_mb": _largest(own["peak_rss_mb"]),
        "peak_mlx_mb": _largest(own["peak_mlx_mb"]),
        **_streaming(own, decoded),
        **_quality(own),
        **latency_figures(own),
    }


def _is_long(own: Columns) -> bool:
    return max(*map(len, own["token_ids"]), *np.nan_to_num(own["completion_tokens"].astype(float))) > WINDOW + 1


def _groups(trials: pd.DataFrame, by: Sequence[str]) -> Iterator[NDArray[Any]]:
    numbers = trials.groupby([*_ARM, *by], dropna=False).ngroup().to_numpy()
    order = np.argsort(numbers, kind="stable")
    yield from np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(order) else ()


def arm_rows(trials: pd.DataFrame, by: Sequence[str] = ()) -> list[dict[str, Any]]:
    trials = checked(trials)
    trials = trials.assign(group=groups_of(trials.category)) if "group" in by and "group" not in trials else trials
    if unknown := [name for name in by if name not in trials]:
        raise MtpError(f"the trials have no column {unknown[0]!r:.60}; summarize by one that they have, or by group")
    columns, costs, rows = {name: trials[name].to_numpy() for name in _USED}, study_costs(trials), []
    named = {name: trials[name].to_numpy() for name in dict.fromkeys((*_SETTINGS, *_FACTS, *by))}
    reasons, usable = trials.excluded.to_numpy(), trials.excluded.isna().to_numpy()
    for group in _groups(trials, by):
        kept = group[usable[group]]
        row = {name: plain(values[(kept if len(kept) else group)[0]]) for name, values in named.items()}
        row |= {name: int(row[name]) for name in _WHOLE if row[name] is not None}
        own, depth = {name: values[kept] for name, values in columns.items()}, row["block_size"] - 1
        cost, is_baseline = costs.get(study_of(row)) if depth else None, row["arm"] == row["baseline"]
        row["predicted_speedup"], row["predicted_speedup_ci"] = cost.predict(rounds_of(own)) if cost else (None, None)
        is_greedy_chain = not (row["temperature"] or row["tree_nodes"]) and row["policy"] == "fixed"
        row |= _figures(own, depth, not (depth and is_baseline)) | {
            "block_size": block_text(row["block_size"], row["policy"]),
            "drafts": row["tree_nodes"] or depth,
            "synthetic": bool(columns["synthetic"][group].any()),
            "excluded": dict(Counter(reasons[group[~usable[group]]])),
            "warning": rounds_of(own).acceptance(depth).warning
            if is_greedy_chain and row["drafter"] == "head"
            else None,
        }
        # An answer that is too short to time still has its score.
        row |= _scores(
            {name: columns[name][group] for name in ("score", "baseline_score", "prompt_index")}, is_baseline
        )
        rows.append(row | ({"quality_reference": "its own target"} if depth and row["quality_tokens"] else {}))
    return rows


def summarize(trials: pd.DataFrame, by: str | Sequence[str] = ()) -> pd.DataFrame:
    """A row per arm, with the figures that `mtp-bench` prints; with `by`, such as "category", one per value too.

    Any rows of `read_trials` will do, as each has its baseline's figures. `by="group"` gives Spec-Bench's six groups.
    """
    rows = arm_rows(trials, [by] if isinstance(by, str) else by)
    if lost := [row for row in rows if row["unpaired"] and row["arm"] != row["baseline"]]:
        notice = (
            f"{sum(row['unpaired'] for row in lost)} trials, such as those of {lost[0]['arm']}, have no baseline among "
            "these rows, and are in no speed-up; keep the rows of block 1, or read the run with read_trials"
        )
        warnings.warn(notice, MtpWarning, stacklevel=2)
    return pd.DataFrame(rows)
