"""The columns of a run's trials, and which trials count."""

from typing import Any

import pandas as pd
import pyarrow as pa

from mtp_kernels.ops import PHASES

from ..axes import ARM_SETTINGS

FORMAT_VERSION = 3
KEY = ["arm", "prompt_index", "turn", "repeat"]
PROFILED = (*PHASES, "rollback", "disk", "python")
UNTIMED = "no token followed the first, so there is no decoding to time"
_OF_SETTINGS = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.string()}
_TYPES = {
    pa.int64(): """format_version arm_index prompt_index turn repeat seed rounds drafted accepted dropped
        repeated_4grams all_4grams distinct_experts cores trace_depth companion_tokens expert_slots expert_hits
        expert_misses expert_bytes prefill_expert_bytes quality_tokens """
    + " ".join(f"phase_{phase}_bytes" for phase in PROFILED),
    pa.string(): """arm baseline family status reason excluded category prompt simd text stop_reason checkpoint_digest
        mtp_bench_version versions machine system host worker sitting kv_type_used quality_reference
        record_id reference fields traceback""",
    pa.bool_(): "synthetic shortlisted",
    pa.float64(): """started prefill_s decode_s decode_tok_s draft_s verify_s rollback_s peak_rss_mb peak_mlx_mb
        memory_gb bandwidth_gb_s load other_cores expert_hit_rate expert_wait_s kl top1_agreement """
    + " ".join(f"phase_{phase}_s" for phase in PROFILED),
    pa.list_(pa.int64()): "prompt_ids token_ids round_drafted round_accepted trace_tokens cost_block",
    pa.list_(pa.float64()): "round_s cost_s cost_draft_s cost_verify_s cost_rollback_s cost_experts cost_wait_s",
    pa.list_(pa.string()): "pieces round_rejected",
    pa.list_(pa.list_(pa.int64())): "round_drafts trace_drafts",
    pa.list_(pa.list_(pa.float64())): "trace_confidences",
}
SCHEMA = pa.schema(
    [(name, kind) for kind, names in _TYPES.items() for name in names.split()]
    + [(name, _OF_SETTINGS[setting.kind]) for name, setting in ARM_SETTINGS.items()]
)
# What a trial that gave no output has, so that counts stay whole numbers.
_NOTHING: dict[str, Any] = {
    "format_version": FORMAT_VERSION,
    "synthetic": False,
    "decode_s": 0.0,
    **dict.fromkeys(("rounds", "drafted", "accepted", "dropped", "repeated_4grams", "all_4grams"), 0),
    "companion_tokens": 0,
    **{name: [] for name in ("prompt_ids", "token_ids", "round_drafts", "round_drafted", "round_accepted", "round_s")},
}


def as_table(rows: list[dict[str, Any]]) -> Any:
    return pa.Table.from_pylist([_NOTHING | row for row in rows], SCHEMA)


def exclusions(trials: pd.DataFrame) -> list[str | None]:
    """Why each trial is left out of the figures, or None."""
    trials = trials.reset_index(drop=True)
    own = pd.Series(None, trials.index, object)
    own[trials.decode_tok_s.isna()] = UNTIMED
    own[trials.status != "ok"] = trials.status + ": " + trials.reason.fillna("")
    same = [name for name in ("host", "simd", "mtp_bench_version") if name in trials]
    plain = trials.assign(usable=own.isna())[[*KEY, *same, "usable"]].rename(columns={"arm": "baseline"})
    paired = trials[["baseline", *KEY[1:]]].merge(plain.drop_duplicates(["baseline", *KEY[1:]]), how="left")
    own[own.isna() & paired.usable.ne(True)] = "its plain baseline has no time to compare with"
    moved = (paired[same].fillna("") != trials[same].fillna("")).any(axis=1)
    own[own.isna() & moved] = "its plain baseline ran on another machine or release"
    return [reason if isinstance(reason, str) else None for reason in own]
