"""The columns of a run's trials, and which trials count."""

import base64
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mtp_kernels.ops import PHASES

from ..axes import ARM_SETTINGS

FORMAT_VERSION = 4
KEY = ["arm", "prompt_index", "turn", "repeat"]
PROFILED = (*PHASES, "rollback", "disk", "python")
UNTIMED = "no token followed the first, so there is no decoding to time"
_OF_SETTINGS = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.string()}
_TYPES = {
    pa.int64(): """format_version arm_index prompt_index turn repeat seed rounds drafted accepted dropped
        repeated_4grams all_4grams distinct_experts cores trace_depth companion_tokens expert_slots expert_hits
        expert_misses expert_foreseen expert_bytes prefill_expert_bytes quality_tokens trace_nodes
        image_tokens prompt_tokens completion_tokens cached_tokens drafting_rounds load_tokens """
    + " ".join(f"phase_{phase}_bytes" for phase in PROFILED),
    pa.string(): """arm baseline family status reason excluded category prompt simd text stop_reason checkpoint_digest
        mtp_bench_version versions machine system host worker sitting kv_type_used quality_reference
        record_id reference fields traceback rival model_commit scorer
        server_dialect server_model server_version server_note""",
    pa.bool_(): "synthetic shortlisted lossy own_depth remembers memory_lost",
    pa.float64(): """started prefill_s decode_s decode_tok_s draft_s verify_s rollback_s peak_rss_mb peak_mlx_mb
        memory_gb bandwidth_gb_s load other_cores expert_hit_rate expert_wait_s kl top1_agreement score
        cost_other_cores server_tok_s server_prefill_s load_s """
    + " ".join(f"phase_{phase}_s" for phase in PROFILED),
    pa.list_(pa.int64()): """prompt_ids token_ids round_drafted round_accepted round_judged trace_tokens cost_block
        accepted_at progress_tokens progress_rounds""",
    pa.list_(pa.float64()): """round_s cost_s cost_draft_s cost_verify_s cost_rollback_s cost_experts cost_wait_s
        progress_s load_ttft_s load_tpot_s""",
    pa.list_(pa.float32()): """draft_confidence draft_probability draft_entropy token_regret token_probability
        token_draft_probability token_budget_kl""",
    pa.large_binary(): "routing",
    pa.list_(pa.bool_()): "draft_accepted token_budget_same",
    pa.list_(pa.string()): "pieces round_rejected draft_texts remarks",
    pa.list_(pa.list_(pa.int64())): "round_drafts round_parents trace_drafts trace_parents",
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
    """From rows as JSON holds them, in which bytes are in Base64."""
    decoded = ({"routing": base64.b64decode(row["routing"])} if row.get("routing") else {} for row in rows)
    return pa.Table.from_pylist([_NOTHING | row | own for row, own in zip(rows, decoded, strict=True)], SCHEMA)


def with_baselines(trials: pd.DataFrame) -> pd.DataFrame:
    """Adds what each trial is paired with, so that any rows can be summarized without their baselines' rows."""
    place = ["model", "baseline", *KEY[1:]]
    plain = trials[(trials.arm == trials.baseline) & (trials.status == "ok")].drop_duplicates(place)
    plain = plain.assign(decode_tok_s=plain.decode_tok_s.where(plain.excluded.isna()), found=True)
    own = ["found", "decode_tok_s", "token_ids", "text", "score", "sitting"]
    paired = trials[place].merge(plain[[*place, *own]], how="left", on=place).set_index(trials.index)
    outputs = zip(trials.server.notna(), trials.text, paired.text, trials.token_ids, paired.token_ids, strict=True)
    same = [a == b if is_served else np.array_equal(ids, others) for is_served, a, b, ids, others in outputs]
    found = {
        "baseline_tok_s": paired.decode_tok_s,
        "baseline_score": paired.score,
        "same_as_baseline": pd.Series(same, trials.index, float),
        "apart_from_baseline": paired.sitting.notna() & (paired.sitting != trials.sitting),
    }
    columns = {name: new.astype(float).where(paired.found.notna(), trials.get(name)) for name, new in found.items()}
    return pd.concat([trials.drop(columns=list(columns), errors="ignore"), pd.DataFrame(columns).astype(float)], axis=1)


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
