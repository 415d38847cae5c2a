"""Configs as text that stays the same from release to release, for the digests that runs and heads store."""

from dataclasses import fields, is_dataclass
from typing import Any

# These are always written, in this order. Never change them: stored digests depend on it.
_FIRST_FIELDS = {
    "ModelConfig": """architecture vocabulary width context recurrent heads kv_heads head_size mlp_width eps tied
        rope_theta rotated rope_stretch biased gated_delta moe gguf_order""",
    "GatedDeltaConfig": "key_heads value_heads key_size value_size taps",
    "MoeConfig": "experts top_k shared_width",
    "Wiring": "pre_norm hidden_first",
}


def stable_text(value: Any) -> str:
    """`Name(field=value, ...)`. Any other field follows those above, by name, and only if it is off its default."""
    if not is_dataclass(value):
        return repr(value)
    kind = type(value).__name__
    first = _FIRST_FIELDS.get(kind, "").split()
    later = (f.name for f in fields(value) if f.repr and f.name not in first and getattr(value, f.name) != f.default)
    return f"{kind}({', '.join(f'{name}={stable_text(getattr(value, name))}' for name in [*first, *sorted(later)])})"
