"""From trials to one row per arm."""

from typing import Any

import numpy as np
import pandas as pd

from mtp.acceptance import Acceptance
from mtp.profile import profile_rows
from mtp_kernels.ops import PHASES, Cost

from .statistics import ratio_interval

_PAIRED_BY = ["prompt_index", "repeat"]


def acceptance_of(trials: pd.DataFrame) -> Acceptance:
    """Pools the rounds of trials that share a block size."""
    rounds = (
        (len(drafts), int(accepted))
        for all_drafts, all_accepted in zip(trials.round_drafts, trials.round_accepted, strict=True)
        for drafts, accepted in zip(all_drafts, all_accepted, strict=True)
    )
    return Acceptance.count(rounds, int(trials.block_size.max()) - 1)


def profile_of(trials: pd.DataFrame, bandwidth: float) -> list[dict[str, Any]]:
    phases = (*PHASES, "rollback", "python")
    costs = {p: Cost(float(trials[f"phase_{p}_s"].sum()), int(trials[f"phase_{p}_bytes"].sum())) for p in phases}
    return profile_rows(costs, int((trials.token_ids.map(len) - 1).sum()), bandwidth)


def _arm(trials: pd.DataFrame, plain: pd.DataFrame) -> dict[str, Any]:
    pairs = trials.merge(plain, on=_PAIRED_BY, suffixes=("", "_plain"))
    timed = pairs.dropna(subset=["decode_tok_s", "decode_tok_s_plain"])
    logs = np.log((timed.decode_tok_s / timed.decode_tok_s_plain).astype(float))
    # Repeats of a prompt are not independent, so they are averaged first, unless they are all there is.
    over = "repeats" if timed.prompt_index.nunique() == 1 else "prompts"
    speedup, interval = ratio_interval(list(logs if over == "repeats" else logs.groupby(timed.prompt_index).mean()))
    same = [np.array_equal(*pair) for pair in zip(pairs.token_ids, pairs.token_ids_plain, strict=True)]
    acceptance, seconds, fourgrams = acceptance_of(trials), trials.decode_s.sum(), trials.all_4grams.sum()
    return {
        "drafts": int(trials.block_size.max()) - 1,
        "trials": len(trials),
        "synthetic": bool(trials.synthetic.any()),
        "decode_tok_s": float((trials.token_ids.map(len) - 1).sum() / seconds) if seconds else None,
        "speedup": speedup,
        "speedup_ci": interval,
        "speedup_ci_over": over,
        "acceptance_rate": acceptance.rate,
        "acceptance_length": acceptance.length,
        "survival": acceptance.survival,
        "identical": float(np.mean(same)) if same else None,
        "repeated_4grams": float(trials.repeated_4grams.sum() / fourgrams) if fourgrams else None,
        "warning": acceptance.warning,
    }


def arm_rows(trials: pd.DataFrame) -> list[dict[str, Any]]:
    return [
        {"model": model, "dtype": dtype, "block_size": int(size), **_arm(arm, sibling[sibling.block_size == 1])}
        for (dtype, model), sibling in trials.groupby(["dtype", "model"])
        for size, arm in sibling.groupby("block_size")
    ]


def summarize(trials: pd.DataFrame) -> pd.DataFrame:
    """A row per arm, with the figures that `mtp-bench` prints. Filter the trials first to see a part."""
    return pd.DataFrame(arm_rows(trials))
