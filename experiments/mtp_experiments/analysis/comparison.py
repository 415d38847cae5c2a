"""Pairs the arms of two runs, prompt by prompt."""

from typing import Any

import numpy as np
import pandas as pd

from mtp import MtpError

from ..axes import ARM_SETTINGS
from .rounds import acceptance_figures
from .statistics import paired_ratio
from .summary import checked, counted, plain

_SETTINGS = [name for name in ARM_SETTINGS if name not in ("cast", "original", "prompts", "label")]
_CONTEXT = ("machine", "host", "simd", "mtp_bench_version", "versions", "checkpoint_digest", "seed")
_PLACE = ["opening", "occurrence", "turn", "repeat"]


def differences(first: pd.DataFrame, second: pd.DataFrame) -> dict[str, list[list[Any]]]:
    """The settings and circumstances whose values are not the same in both runs."""
    values = {
        name: [sorted({plain(value) for value in run[name].unique()} - {None}) for run in (first, second)]
        for name in (*_SETTINGS, *_CONTEXT)
    }
    return {name: pair for name, pair in values.items() if pair[0] != pair[1]}


def _placed(trials: pd.DataFrame) -> pd.DataFrame:
    """The trials that count, each placed by its prompt's text, as the runs may have used other files or samples."""
    openings = trials[trials.turn == 0].drop_duplicates(["prompts", "prompt_index"]).sort_values("prompt_index")
    openings = openings[["prompts", "prompt_index"]].assign(
        opening=openings.prompt, occurrence=openings.groupby(["prompts", "prompt"], dropna=False).cumcount()
    )
    trials = counted(trials).merge(openings, on=["prompts", "prompt_index"])
    return trials.assign(speedup=trials.decode_tok_s / trials.baseline_tok_s)


def _arms(trials: pd.DataFrame) -> list[tuple[dict[str, Any], pd.DataFrame]]:
    return [({key: plain(arm[key].iloc[0]) for key in _SETTINGS}, arm) for _, arm in trials.groupby("arm_index")]


def _row(first: pd.DataFrame, second: pd.DataFrame) -> dict[str, Any] | None:
    pairs = first.merge(second, on=_PLACE, suffixes=("", "_second"))
    if pairs.empty:
        return None
    row = {"first": first.arm.iloc[0], "second": second.arm.iloc[0], "pairs": len(pairs)}
    for name, column in (("tok_s_ratio", "decode_tok_s"), ("speedup_ratio", "speedup")):
        arrays = (pairs[key].to_numpy() for key in (f"{column}_second", column, "prompt_index", "repeat"))
        row[name], row[f"{name}_ci"], row["ci_over"] = paired_ratio(*arrays)
    for which, suffix in (("first", ""), ("second", "_second")):
        own = {key: pairs[key + suffix * (key not in _PLACE)] for key in first}
        row[f"{which}_acceptance_length"] = acceptance_figures(own, own["block_size"].max() - 1)["acceptance_length"]
    same = [np.array_equal(*pair) for pair in zip(pairs.token_ids, pairs.token_ids_second, strict=True)]
    same = list(pairs.text == pairs.text_second) if (pairs.server.notna() | pairs.server_second.notna()).any() else same
    return row | {
        "identical": float(np.mean(same)),
        "lossy": bool((pairs.lossy | pairs.lossy_second).any()),
        "synthetic": bool((pairs.synthetic | pairs.synthetic_second).any()),
    }


def comparison_rows(first: pd.DataFrame, second: pd.DataFrame) -> list[dict[str, Any]]:
    """A row for each pair of arms that agree on every setting of which the two runs share a value."""
    ours, theirs = (_arms(_placed(checked(run))) for run in (first, second))
    rows = []
    for drafting in (False, True):  # apart, or plain decoding's defaults would count as shared values
        left, right = ([arm for arm in arms if (arm[0]["block_size"] > 1) == drafting] for arms in (ours, theirs))
        shared = [key for key in _SETTINGS if {arm[key] for arm, _ in left} & {arm[key] for arm, _ in right}]
        rows += [_row(a, b) for one, a in left for other, b in right if all(one[key] == other[key] for key in shared)]
    if not any(rows):
        raise MtpError("the two runs share no prompt on arms that match; run both on the same prompts")
    order = {arm.arm.iloc[0]: at for at, (_, arm) in enumerate(ours)}
    return sorted(filter(None, rows), key=lambda row: order[row["first"]])


def compare(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """A row per pair of arms, with the second run's speed and speed-up over the first's, paired by prompt."""
    return pd.DataFrame(comparison_rows(first, second))
