"""What `mtp inspect` reports, from headers and small tensors alone."""

from collections import Counter, defaultdict
from typing import Any

from mtp_kernels.errors import MtpError
from mtp_runtime import footprint
from mtp_runtime.checkpoint import DROPPED_HEAD_NOTICE, Checkpoint
from mtp_runtime.head_kinds.base import Design
from mtp_runtime.read.head_fit import norms_text

from ..model import notices, resolve_savings

# The first marker that a tensor's name holds gives its group.
_GROUPS = {
    "mtp.": "head",
    "per_layer": "per-layer inputs",
    "embed_tokens": "embedding",
    "lm_head": "lm_head",
    "linear_attn": "gated delta",
    "self_attn": "attention",
    "switch_mlp": "routed experts",
    "shared_expert.": "shared expert",
    "_proj": "mlp",
    "": "routers",
}


def _precision(checkpoint: Checkpoint) -> dict[str, dict[str, int]]:
    """Bytes of matrices, by group and encoding."""
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for name, weight in checkpoint.weights():
        if len(weight.shape) > 1 and not name.endswith(("conv1d", "base_kernel")):
            group = next(group for marker, group in _GROUPS.items() if marker in name)
            groups[group][f"{weight.bits}-bit affine/{weight.group}" if weight.group else weight.encoding] += (
                weight.nbytes
            )
    return {group: dict(counts.most_common()) for group, counts in groups.items()}


def _warnings(checkpoint: Checkpoint, backend: str, dtype: str, needed: int, context: int) -> list[str]:
    found = notices(checkpoint, backend, dtype)
    if checkpoint.declares_head and not checkpoint.head:
        found.append(DROPPED_HEAD_NOTICE)
    if needed > (limit := footprint.memory_limit()):
        sizes = f"it needs {footprint.size_text(needed)} of memory, and this machine has {footprint.size_text(limit)}"
        found.append("; ".join(filter(None, [sizes, footprint.streaming_advice(checkpoint, backend, dtype, limit)])))
    if context > checkpoint.config.context:
        found.append(f"a context of {context} is beyond the model's {checkpoint.config.context}")
    try:
        if checkpoint.tokenizer is None:
            found.append("there is no tokenizer, so only --prompt-ids will work")
        elif checkpoint.tokenizer.template is None:
            found.append("there is no chat template, so prompts need --raw")
    except MtpError as error:
        found.append(str(error))
    return found


def _design(design: Design) -> dict[str, Any]:
    return {
        "name": design.title,
        "layers": len(design.body.recurrent),
        "taps": list(design.taps),
        "draft_vocabulary": design.draft_vocabulary,
        "trained_drafts": design.trained_drafts,
    }


def describe(
    checkpoint: Checkpoint,
    backend: str,
    dtype: str,
    context: int,
    kv_type: str = "auto",
    expert_cache: str | None = None,
) -> dict[str, Any]:
    config, head = checkpoint.config, checkpoint.head
    kv_types, slots = resolve_savings(checkpoint, backend, dtype, kv_type, expert_cache)
    weights = footprint.weight_bytes(checkpoint, backend, dtype, slots)
    needed = weights + footprint.state_bytes(checkpoint, dtype, context, kv_types)
    return {
        "architecture": config.architecture,
        "format": checkpoint.format,
        "synthetic": checkpoint.synthetic,
        "layers": len(config.recurrent),
        "gated_delta_layers": sum(config.recurrent),
        "sliding_layers": sum(bool(sight.window) for sight in config.sights),
        "window": config.window or None,
        "shared_kv_layers": config.shared_kv_layers,
        "experts": config.moe.experts if config.moe else 0,
        "experts_per_token": config.moe.top_k if config.moe else 0,
        "vocabulary": config.vocabulary,
        "tied": config.tied,
        "dtype": checkpoint.dtype,
        "precision": _precision(checkpoint),
        "has_head": head is not None,
        "head_kind": head and head.kind,
        "head_design": _design(head.design) if head and head.design else None,
        "head_file": head and head.file.name,
        "head_embedded": head and head.embedded,
        "head_experts": head and head.experts,
        "head_wiring": head and str(head.wiring),
        "trunk_norms": "raw" if checkpoint.raw_norms else "shifted",
        "head_norms": head and norms_text(head.raw_norms),
        "sampling": checkpoint.sampling,
        "bytes_per_token": footprint.bytes_per_token(checkpoint),
        "backend": backend,
        "context": context,
        "kv_type_used": str(kv_types),
        "expert_slots": slots,
        "weight_bytes": weights,
        "memory_bytes": needed,
        "warnings": _warnings(checkpoint, backend, dtype, needed, context),
    }


def report_lines(report: dict[str, Any]) -> list[tuple[str, str]]:
    size = footprint.size_text
    layers = f"{report['layers']} layers ({report['gated_delta_layers']} Gated DeltaNet)"
    if report["window"]:
        shared = f", {report['shared_kv_layers']} share KV" * bool(report["shared_kv_layers"])
        layers = f"{report['layers']} layers ({report['sliding_layers']} slide over {report['window']} tokens{shared})"
    experts = f", {report['experts_per_token']} of {report['experts']} experts per token" if report["experts"] else ""
    head = norms = ""
    if design := report["head_design"]:
        head = f"in {report['head_file']}; layers: {design['layers']}; {report['head_wiring']}"
        head += f"; {design['draft_vocabulary']} tokens"
        if drafts := design["trained_drafts"]:
            head += f"; trained for --block-size {drafts + 1}"
    elif report["has_head"]:
        head = (
            f"{'inside' if report['head_embedded'] else 'separate, in'} {report['head_file']}; {report['head_wiring']}"
        )
        head += f"; {report['head_experts']} experts" if report["head_experts"] != report["experts"] else ""
        norms = f", head {report['head_norms']}" + ("" if report["head_norms"] in ("raw", "shifted") else " raw")
    return [
        (
            "architecture",
            f"{report['architecture']}, {layers}{experts}, {'tied' if report['tied'] else 'untied'} output",
        ),
        ("format", f"{report['format']}, {report['dtype']}"),
        *(
            (f"  {group}", ", ".join(f"{encoding} {size(count)}" for encoding, count in counts.items()))
            for group, counts in report["precision"].items()
        ),
        (f"{design['name'] if design else 'MTP'} head", head or "none"),
        ("norms", f"trunk {report['trunk_norms']}{norms}"),
        *[("sampling", ", ".join(f"{k} {v:g}" for k, v in report["sampling"].items()))] * bool(report["sampling"]),
        ("read per token", size(report["bytes_per_token"])),
        ("memory", f"{size(report['memory_bytes'])} on {report['backend']} at a context of {report['context']}"),
        ("  KV cache", report["kv_type_used"]),
        *[("  expert slots", f"{report['expert_slots']} per layer")] * bool(report["expert_slots"]),
    ]
