"""Where decoding's time went, beside the time that reading the same bytes must take."""

from collections.abc import Mapping, Sequence
from typing import Any

from mtp_kernels.errors import MtpError
from mtp_kernels.ops import Cost, Ops


def require_counters(ops: Ops) -> None:
    if not ops.costs():
        raise MtpError(
            "--profile needs the cpu back end's native kernels, as lazy work cannot be timed; use --backend cpu"
        )


def phase_costs(
    before: Mapping[str, Cost], after: Mapping[str, Cost], rollback_s: float, total_s: float, wait_s: float | None
) -> dict[str, Cost]:
    """Time and bytes by phase. Python's share is what the counters, the rollback and the disk leave of the total."""
    costs = {
        name: Cost(after[name].seconds - old.seconds, after[name].bytes - old.bytes) for name, old in before.items()
    }
    costs["rollback"] = Cost(rollback_s, 0)  # the next pass's GDN phase applies the tape
    costs |= {} if wait_s is None else {"disk": Cost(wait_s, 0)}
    return costs | {"python": Cost(total_s - sum(cost.seconds for cost in costs.values()), 0)} if before else {}


def profile_rows(costs: Mapping[str, Cost], tokens: int, bandwidth: float) -> list[dict[str, Any]]:
    """A row of figures per token for each phase, and a last one for the total."""
    total = Cost(sum(cost.seconds for cost in costs.values()), sum(cost.bytes for cost in costs.values()))
    return [
        {
            "phase": name,
            "ms": 1e3 * cost.seconds / tokens,
            "mb": cost.bytes / tokens / 1e6,
            "limit_ms": 1e3 * cost.bytes / bandwidth / tokens,
            "bandwidth_share": cost.bytes / bandwidth / cost.seconds if cost.bytes else None,
        }
        for name, cost in {**costs, "total": total}.items()
        if tokens
    ]


def profile_table(rows: Sequence[Mapping[str, Any]], bandwidth: float) -> list[tuple[str, ...]]:
    header = ("phase", "ms/token", "MB/token", f"ms at {bandwidth / 1e9:.1f} GB/s", "share of limit")
    figures = (
        (r["phase"], f"{r['ms']:.2f}", f"{r['mb']:.1f}", f"{r['limit_ms']:.2f}", r["bandwidth_share"]) for r in rows
    )
    return [header, *((*cells, "-" if share is None else f"{share:.2f}") for *cells, share in figures)]
