"""How what an earlier release stored is read today."""

from typing import Any

import numpy as np
import pandas as pd

from mtp_kernels.kv_types import KvTypes

from ..axes import ARM_SETTINGS
from .columns import SCHEMA, UNTIMED

# The keys of an arm in version 1 of `run.json`, which hashes them in this order. A new axis never goes here.
_ALWAYS_IDENTIFYING = (
    "model cast original head head_norms head_wiring backend dtype threads quantize_activations cheap_drafts kv_type "
    "expert_cache file_cache prompts context_length max_tokens raw thinking ignore_eos prefill_chunk batch_size "
    "temperature top_k top_p min_p repetition_penalty presence_penalty drafter draft_model verifier block_size policy "
    "min_confidence control"
)
# These could be set in format 1, which did not always keep them. So their defaults would be guesses.
_UNKNOWN_IN_FORMAT_1 = (
    *("cast", "head_norms", "head_wiring", "quantize_activations", "cheap_drafts"),
    *("max_tokens", "raw", "ignore_eos", "prefill_chunk"),
)


def identifying(arms: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Arms as a run's identity has them. A later axis counts only off its default, so that older runs resume."""
    used = [name for name, setting in ARM_SETTINGS.items() if any(arm[name] != setting.default for arm in arms)]
    return [{name: arm[name] for name in (*_ALWAYS_IDENTIFYING.split(), *used)} for arm in arms]


def upgraded(trials: pd.DataFrame) -> pd.DataFrame:
    """Trials with every column of today. One from before an axis existed ran with that axis's default."""
    trials = trials if "arm" in trials else _with_arms(trials)
    if missing := [name for name in SCHEMA.names if name not in trials]:
        trials = pd.concat([trials, pd.DataFrame(dict.fromkeys(missing), trials.index)], axis=1)
    filled, later = {}, trials.format_version != 1
    if (before_kv_types := trials.kv_type.isna()).any():
        used = trials.dtype.map(lambda dtype: str(KvTypes(dtype, dtype)))
        filled["kv_type_used"] = used.where(before_kv_types, trials.kv_type_used)
    if (before_lookahead := trials.expert_lookahead.isna() & trials.expert_cache.notna()).any():
        trials = trials.assign(expert_lookahead=trials.expert_lookahead.astype(object).mask(before_lookahead, False))
    defaults = {name: setting.default for name, setting in ARM_SETTINGS.items() if setting.default is not None}
    for name, default in (defaults | {"companion_tokens": 0, "lossy": False, "own_depth": False}).items():
        if (gaps := trials[name].isna() & (later | (name not in _UNKNOWN_IN_FORMAT_1))).any():
            column = trials[name].astype(object).mask(gaps, default)
            filled[name] = column if column.isna().any() else column.astype(type(default))
    return trials.assign(**filled) if filled else trials


def _with_arms(trials: pd.DataFrame) -> pd.DataFrame:
    """Names the arms of format 1, where an arm was a sibling and a block size."""
    family = trials.dtype.astype(str)
    drafting = trials.block_size > 1
    trials = trials.assign(
        family=family,
        arm=family + ", block " + trials.block_size.astype(str),
        baseline=family + ", block 1",
        arm_index=trials.groupby(["dtype", "model", "block_size"]).ngroup(),
        drafter=drafting.map({True: "head"}),
        round_drafted=[np.array([len(drafts) for drafts in rounds], int) for rounds in trials.round_drafts],
        round_s=[np.empty(0)] * len(trials),
        original=trials.model,
        shortlisted=trials.get("cheap_drafts"),
        status="ok",
        reason=None,
        turn=0,
        dropped=0,
    )
    return trials.assign(excluded=trials.decode_tok_s.isna().map({True: UNTIMED}))
