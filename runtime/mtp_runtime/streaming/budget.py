"""From what a user asks of the expert cache to slots per layer."""

import re

from mtp_kernels.errors import MtpError

from ..checkpoint import Checkpoint
from ..footprint import size_text, slot_bytes

_UNITS = {"k": 1, "m": 2, "g": 3, "t": 4}
_REQUEST = re.compile(r"(?P<slots>[0-9]{1,9})|(?P<size>[0-9]{0,15}\.?[0-9]{1,15})(?P<unit>[kmgt])(?P<binary>i)?b?")


def canonical_expert_cache(request: int | str) -> str:
    """One spelling for each request: slots per layer, such as `16`, or a size for all layers, such as `2GB`."""
    found = _REQUEST.fullmatch(re.sub(r"(?<=[0-9])\s+(?=[a-z])", "", str(request).strip().lower()))
    if not found or not float(found["slots"] or found["size"]):
        raise MtpError(
            f"the expert cache takes slots per layer, such as 16, or a size such as 2GB, not {request!r:.60}"
        )
    return (
        str(int(found["slots"]))
        if found["slots"]
        else f"{found['size']}{found['unit'].upper()}{found['binary'] or ''}B"
    )


def slots_in(request: int | str, each: int, top_k: int, experts: int) -> int:
    """The slots per layer that a request comes to, where one in every layer takes `each` bytes."""
    found = _REQUEST.fullmatch(canonical_expert_cache(request).lower())
    assert found
    if found["slots"]:
        slots = int(found["slots"])
    else:
        slots = int(float(found["size"]) * (1024 if found["binary"] else 1000) ** _UNITS[found["unit"]] // each)
    if slots < top_k:
        least = top_k * each
        raise MtpError(
            f"an expert cache of {request} cannot hold one token's experts; give at least {top_k} slots per layer, "
            f"or {size_text(least + (1e7 if least >= 1e9 else 1e5))}"  # rounded up, so that it is enough as printed
        )
    return min(slots, experts)


def slots_for(checkpoint: Checkpoint, request: int | str, backend: str, dtype: str) -> int:
    if (moe := checkpoint.config.moe) is None:
        raise MtpError(f"{checkpoint.path} is a dense model, so it has no experts to stream; drop --expert-cache")
    return slots_in(request, slot_bytes(checkpoint, backend, dtype), moe.top_k, moe.experts)
