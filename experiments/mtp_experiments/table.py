"""A run's figures as text."""

from typing import Any

from mtp_runtime.checkpoint import SYNTHETIC_NOTICE

_HEADER = (
    "dtype",
    "block",
    "drafts",
    "tok/s",
    "speed-up [95%]",
    "accept rate",
    "length",
    "survival",
    "identical",
    "repeats",
)
_LOOPING = 0.3


def figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def with_interval(value: float | None, interval: list[float] | None) -> str:
    return figure(value, ".2f") + (" [{:.2f}, {:.2f}]".format(*interval) if interval else "")


def table_rows(arms: list[dict[str, Any]]) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [_HEADER]
    for arm in arms:
        rows.append(
            (
                arm["dtype"],
                str(arm["block_size"]),
                str(arm["drafts"]),
                figure(arm["decode_tok_s"], ".1f"),
                with_interval(arm["speedup"], arm["speedup_ci"]) if arm["drafts"] else "baseline",
                figure(arm["acceptance_rate"], ".2f"),
                figure(arm["acceptance_length"], ".2f"),
                " ".join(f"{share:.2f}" for share in arm["survival"]) or "-",
                figure(arm["identical"], ".0%"),
                figure(arm["repeated_4grams"], ".0%"),
            )
        )
    return rows


def footnotes(arms: list[dict[str, Any]]) -> list[str]:
    notes = [
        "identical: outputs equal to plain decoding's. repeats: 4-grams of tokens that an output had already used."
    ]
    if any(arm["drafts"] for arm in arms):
        over = arms[-1]["speedup_ci_over"]
        spread = (
            f"its interval is over {over}" if arms[-1]["speedup_ci"] else "an interval needs two prompts or --repeats 2"
        )
        notes.insert(0, f"Speed-up is paired with the same model's plain decoding; {spread}.")
    if any((arm["repeated_4grams"] or 0) >= _LOOPING for arm in arms):
        notes.append("The text loops, which inflates acceptance.")
    if arms[0]["model"] == "demo":
        notes.append("The demo is a small teaching model: its figures do not predict a large model's.")
    if arms[0]["synthetic"]:
        notes.append(f"Note: {SYNTHETIC_NOTICE}.")
    return notes
