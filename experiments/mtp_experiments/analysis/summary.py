"""From trials to one row per arm."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mtp import MtpError
from mtp.engine.profile import profile_rows
from mtp_kernels.ops import Cost

from ..axes import ARM_SETTINGS
from ..planning.arms import block_text
from ..storage.columns import KEY, PROFILED
from ..storage.migrations import upgraded
from .costs import family_costs
from .rounds import Rounds, flat
from .statistics import paired_ratio

WINDOW = 1000  # tokens
Columns = dict[str, NDArray[Any]]
_ARM = ["arm_index", "arm", "model"]
_SETTINGS = ("model", "dtype", "arm", "baseline", "family", *ARM_SETTINGS)
_USED = (
    *("prompt_index", "repeat", "token_ids", "round_drafted", "round_accepted", "round_s", "dropped", "synthetic"),
    *("decode_s", "decode_tok_s", "prefill_s", "repeated_4grams", "all_4grams", "peak_rss_mb", "peak_mlx_mb"),
    *("companion_tokens", "expert_hits", "expert_misses", "expert_bytes", "expert_wait_s"),
    *("quality_tokens", "kl", "top1_agreement"),
)
_FACTS = ("kv_type_used", "expert_slots", "quality_reference")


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
    return trials


def counted(trials: pd.DataFrame) -> pd.DataFrame:
    return trials[trials.excluded.isna()]


def rounds_of(trials: Any) -> Rounds:
    drafted, accepted = np.asarray(trials["round_drafted"]), np.asarray(trials["round_accepted"])
    return Rounds.of(drafted, accepted, np.asarray(trials["prompt_index"]), int(np.sum(trials["dropped"])))


def profile_of(trials: pd.DataFrame, bandwidth: float) -> list[dict[str, Any]]:
    phases = [phase for phase in PROFILED if trials[f"phase_{phase}_s"].notna().any()]
    costs = {p: Cost(float(trials[f"phase_{p}_s"].sum()), int(trials[f"phase_{p}_bytes"].sum())) for p in phases}
    return profile_rows(costs, int((trials.token_ids.map(len) - 1 + trials.companion_tokens).sum()), bandwidth)


def _by_window(own: Columns) -> list[float]:
    """Decoding speed over each thousand tokens of the outputs, if any has more than one thousand."""
    long = [len(seconds) > 0 for seconds in own["round_s"]]
    if not any(long) or max(map(len, own["token_ids"])) <= WINDOW + 1:
        return []
    tokens = [np.asarray(accepted) + 1 for accepted in own["round_accepted"][long]]
    windows = flat([(np.cumsum(some) - some) // WINDOW for some in tokens])
    speeds = np.bincount(windows, flat(tokens)) / np.bincount(windows, flat(own["round_s"][long], float))
    return list(speeds.tolist())


def _largest(values: NDArray[Any]) -> float | None:
    return plain(np.fmax.reduce(values.astype(float), initial=np.nan))  # type: ignore[no-any-return]


def _share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def _streaming(own: Columns, decoded: int) -> dict[str, float | None]:
    hits, misses, read, wait_s = (
        np.nansum(own[f"expert_{n}"].astype(float)) for n in ("hits", "misses", "bytes", "wait_s")
    )
    figures = {"expert_hit_rate": _share(hits, hits + misses), "expert_mb_per_token": _share(read / 1e6, decoded)}
    figures |= {"expert_wait_share": _share(wait_s, own["decode_s"].sum())}
    return figures if hits + misses else dict.fromkeys(figures)


def _quality(own: Columns) -> dict[str, float | None]:
    tokens = own["quality_tokens"].astype(float)
    means = {name: np.nansum(tokens * own[name].astype(float)) for name in ("kl", "top1_agreement")}
    return {"quality_tokens": int(np.nansum(tokens))} | {n: _share(v, np.nansum(tokens)) for n, v in means.items()}


def _figures(own: Columns, rounds: Rounds, depth: int) -> dict[str, Any]:
    speedup, interval, over = paired_ratio(own["decode_tok_s"], own["plain_tok_s"], own["prompt_index"], own["repeat"])
    paired = [pair for pair in zip(own["token_ids"], own["plain_ids"], strict=True) if np.ndim(pair[1])]
    seconds, fourgrams, count = own["decode_s"].sum(), own["all_4grams"].sum(), len(own["decode_s"])
    tokens = sum(map(len, own["token_ids"]))
    decoded = tokens - count + int(own["companion_tokens"].sum())
    return {
        "drafts": depth,
        "trials": count,
        "tokens": tokens,
        "decode_tok_s": _share(decoded, seconds),
        "speedup": speedup,
        "speedup_ci": interval,
        "speedup_ci_over": over,
        "timed_apart": int(own["apart"].sum()),
        **rounds.figures(depth),
        "identical": float(np.mean([np.array_equal(*pair) for pair in paired])) if paired else None,
        "repeated_4grams": float(own["repeated_4grams"].sum() / fourgrams) if fourgrams else None,
        "tok_s_by_1000": _by_window(own),
        "prefill_s": plain(own["prefill_s"].astype(float).mean()) if count else None,
        "peak_rss_mb": _largest(own["peak_rss_mb"]),
        "peak_mlx_mb": _largest(own["peak_mlx_mb"]),
        **_streaming(own, decoded),
        **_quality(own),
    }


def _with_baselines(trials: pd.DataFrame) -> Columns:
    place = ["model", "baseline", "prompt_index", "turn", "repeat"]
    bases = counted(trials)[lambda frame: frame.arm == frame.baseline].drop_duplicates(place)
    paired = trials[place].merge(bases[[*place, "decode_tok_s", "token_ids", "sitting"]], how="left", on=place)
    columns = {name: trials[name].to_numpy() for name in _USED}
    columns["apart"] = (paired.sitting.notna() & (paired.sitting != trials.sitting)).to_numpy()
    return columns | {"plain_tok_s": paired.decode_tok_s.to_numpy(), "plain_ids": paired.token_ids.to_numpy()}


def _groups(trials: pd.DataFrame, by: Sequence[str]) -> Iterator[NDArray[Any]]:
    numbers = trials.groupby([*_ARM, *by], dropna=False).ngroup().to_numpy()
    order = np.argsort(numbers, kind="stable")
    yield from np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(order) else ()


def arm_rows(trials: pd.DataFrame, by: Sequence[str] = ()) -> list[dict[str, Any]]:
    trials = checked(trials)
    columns, costs, rows = _with_baselines(trials), family_costs(trials), []
    named = {name: trials[name].to_numpy() for name in dict.fromkeys((*_SETTINGS, *_FACTS, *by))}
    reasons, usable = trials.excluded.to_numpy(), trials.excluded.isna().to_numpy()
    for group in _groups(trials, by):
        kept = group[usable[group]]
        row = {name: plain(values[(kept if len(kept) else group)[0]]) for name, values in named.items()}
        row |= {name: int(row[name]) for name in ("threads", "context_length", "expert_slots") if row[name] is not None}
        own, depth = {name: values[kept] for name, values in columns.items()}, row["block_size"] - 1
        rounds, cost = rounds_of(own), costs.get((row["model"], row["family"])) if depth else None
        greedy_head = row["drafter"] == "head" and not row["temperature"] and row["policy"] == "fixed"
        row |= _figures(own, rounds, depth) | {
            "block_size": block_text(row["block_size"], row["policy"]),
            "predicted_speedup": cost and cost.speedup(rounds),
            "synthetic": bool(columns["synthetic"][group].any()),
            "excluded": dict(Counter(reasons[group[~usable[group]]])),
            "warning": rounds.acceptance(depth).warning if greedy_head else None,
        }
        rows.append(row)
    return rows


def summarize(trials: pd.DataFrame, by: str | Sequence[str] = ()) -> pd.DataFrame:
    """A row per arm, with the figures that `mtp-bench` prints; with `by`, such as "category", one per value too."""
    return pd.DataFrame(arm_rows(trials, [by] if isinstance(by, str) else by))
