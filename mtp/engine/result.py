"""What a generation gives."""

from dataclasses import dataclass

from mtp_runtime.routing import Routing


@dataclass(frozen=True, kw_only=True)
class Result:
    """One sequence's text and figures. The attributes are also the keys of `mtp generate --json`."""

    text: str | None  # None without a tokenizer; it leaves out the stop token
    prompt_ids: list[int]
    token_ids: list[int]  # the new ones, with the stop token
    stop_reason: str  # "stop" or "length"
    seed: int | None  # None at temperature 0
    block_size: int  # the largest allowed, where a policy chooses
    policy: str
    rounds: int
    drafted: int
    accepted: int
    round_drafts: list[list[int]]
    round_accepted: list[int]
    prefill_s: float
    decode_s: float
    decode_tok_s: float | None  # None if there was no token after the first
    peak_rss_mb: float  # of the whole process so far
    backend: str
    simd: str
    dtype: str
    synthetic: bool  # the model is a stand-in, from `mtp synth`
    kv_type: str = "auto"  # as it was asked for
    kv_type_used: str = ""  # K/V
    image_tokens: int = 0  # those of `prompt_ids` that stand for images
    tree_nodes: int | None = None
    round_parents: list[list[int]] | None = None  # for trees: each draft's parent, or -1 for the round's first token
    lossy: bool = False  # its verifier or its expert budget makes the text differ from the target's
    # With `record_routing`. A round's rows are its first token and then every draft that was verified.
    prompt_routing: Routing | None = None
    round_routing: list[Routing] | None = None
    # With streamed experts. All but the last are of decoding, and a batch's sequences share them.
    expert_slots: int | None = None
    expert_hits: int | None = None
    expert_misses: int | None = None
    expert_foreseen: int | None = None  # the misses whose reads began in an earlier layer
    expert_hit_rate: float | None = None
    expert_bytes: int | None = None
    expert_wait_s: float | None = None
    prefill_expert_bytes: int | None = None
