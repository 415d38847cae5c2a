"""Figures as rows of text, for the terminal and for reports. The first row is the header."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mtp_runtime.checkpoint import SYNTHETIC_NOTICE

Row = dict[str, Any]
Table = list[tuple[str, ...]]
_LOOPING = 0.3


def figure(value: float | None, form: str = ".2f") -> str:
    return "-" if value is None else format(value, form)


def with_interval(value: float | None, interval: list[float] | None) -> str:
    return figure(value) + (" [{:.2f}, {:.2f}]".format(*interval) if interval else "")


def _curve(values: Sequence[float | None], form: str = ".2f") -> str:
    return " ".join(figure(value, form) for value in values) or "-"


def tabulate(rows: Sequence[Row], columns: Mapping[str, Any]) -> Table:
    """A column is a function of the row, or `key`, or `key:format`."""

    def cell(row: Row, column: Callable[[Row], str] | str) -> str:
        if callable(column):
            return column(row)
        key, _, form = column.partition(":")
        return figure(row[key], form)

    return [tuple(columns), *(tuple(cell(row, column) for column in columns.values()) for row in rows)]


def _name(arm: Row) -> str:
    """Without the block size, which has its own column."""
    return str(arm["family"] + arm["arm"].removeprefix(f"{arm['family']}, block {arm['block_size']}"))


def _speedup(arm: Row) -> str:
    return "baseline" if arm["arm"] == arm["baseline"] else with_interval(arm["speedup"], arm["speedup_ci"])


def _drafts(row: Row) -> str:
    varies = row["block_size"] == "auto" or row["min_confidence"] or row.get("policy", "fixed") != "fixed"
    return f"0-{row['drafts']}" if varies else str(row["drafts"])


_ARM: dict[str, Any] = {"arm": _name, "block": "block_size", "drafts": _drafts}
_ACCEPTANCE: dict[str, Any] = {
    "accept rate": "acceptance_rate:.2f",
    "length": "acceptance_length:.2f",
    "survival": lambda row: _curve(row["survival"]),
}


def table_rows(arms: list[Row]) -> Table:
    speed = {"tok/s": "decode_tok_s:.1f", "speed-up [95%]": _speedup}
    return tabulate(arms, _ARM | speed | _ACCEPTANCE | {"identical": "identical:.0%", "repeats": "repeated_4grams:.0%"})


def category_rows(arms: list[Row]) -> Table:
    columns = {"category": "category", "trials": "trials", "speed-up [95%]": _speedup}
    columns |= {"interval over": lambda arm: arm["speedup_ci_over"] if arm["speedup_ci"] else "-"}
    return tabulate([arm for arm in arms if arm["drafts"]], {"arm": "arm"} | columns | _ACCEPTANCE)


def window_rows(arms: list[Row]) -> Table:
    speeds = {"tok/s over each 1,000 tokens": lambda arm: _curve(arm["tok_s_by_1000"], ".1f")}
    return tabulate([arm for arm in arms if arm["tok_s_by_1000"]], {"arm": "arm", **speeds})


def streaming_rows(arms: list[Row]) -> Table:
    columns = {"arm": "arm", "slots": "expert_slots", "hit rate": "expert_hit_rate:.2f"}
    columns |= {"MB read/token": "expert_mb_per_token:.1f", "time waiting": "expert_wait_share:.0%"}
    return tabulate([arm for arm in arms if arm["expert_slots"]], columns)


def quality_rows(arms: list[Row]) -> Table:
    columns = {"arm": "family", "against": "quality_reference", "KV": "kv_type_used", "tokens": "quality_tokens"}
    return tabulate([a for a in arms if a["quality_tokens"]], columns | {"KL": "kl:.2g", "top-1": "top1_agreement:.1%"})


def resource_rows(arms: list[Row]) -> Table:
    counts = {"trials": "trials", "left out": lambda arm: str(sum(arm["excluded"].values()))}
    memory = {"peak resident MB": "peak_rss_mb:.0f", "peak MLX MB": "peak_mlx_mb:.0f"}
    return tabulate(arms, {"arm": "arm", **counts, "prefill s": "prefill_s:.3f", **memory})


def prediction_table(rows: list[Row]) -> Table:
    return tabulate(
        rows,
        {"arm": "family", "block": "block_size", "drafts": "drafts"}
        | {f"{phase} ms": f"{phase}_ms:.2f" for phase in ("draft", "verify", "rollback")}
        | ({"disk ms": "disk_ms:.2f"} if any(row["disk_ms"] for row in rows) else {})
        | {"experts": "distinct_experts:.1f", "cost": "cost:.2f", "break-even": "break_even:.2f"}
        | {"accept rate": "acceptance_rate:.2f", "from": "acceptance_from"}
        | {"predicted": lambda row: "best: " * row["best"] + figure(row["predicted_speedup"])}
        | {"measured": "speedup:.2f"},
    )


def replay_table(rows: list[Row]) -> Table:
    setting = {"arm": "family", "block": "block_size", "drafts": _drafts, "cut-off": "min_confidence:g"}
    outcome = {"predicted speed-up": "predicted_speedup:.2f", "counts": lambda r: "exact" if r["exact"] else "estimate"}
    return tabulate(rows, setting | {"rounds": "rounds"} | _ACCEPTANCE | outcome)


def comparison_table(rows: list[Row]) -> Table:
    def ratio(name: str) -> Callable[[Row], str]:
        return lambda row: with_interval(row[name], row[f"{name}_ci"])

    return tabulate(
        rows,
        {"first": "first", "second": "second", "pairs": "pairs"}
        | {"tok/s ratio [95%]": ratio("tok_s_ratio"), "speed-up ratio [95%]": ratio("speedup_ratio")}
        | {"lengths": lambda row: _curve([row["first_acceptance_length"], row["second_acceptance_length"]])}
        | {"identical": "identical:.0%"},
    )


def peer_rows(arms: list[Row]) -> Table:
    """The same counts, as each engine would print them."""

    def per(top: str, bottom: str, plus: int = 0) -> Callable[[Row], str]:
        return lambda arm: figure(plus + arm[top] / arm[bottom] if arm[bottom] else None)

    def by_position(arm: Row) -> str:
        rounds = arm["drafting_rounds"]
        return _curve([share * arm["rounds"] / rounds for share in arm["survival"] if rounds])

    return tabulate(
        [arm for arm in arms if arm["drafts"]],
        {
            "arm": "arm",
            "draft tokens (llama.cpp, vLLM)": _drafts,
            "acceptance rate (llama.cpp, vLLM, mlx-vlm)": "acceptance_rate:.1%",
            "mean length (llama.cpp, vLLM)": per("accepted", "drafting_rounds", 1),
            "rate by position (llama.cpp, vLLM)": by_position,
            "accept length (SGLang)": per("tokens", "rounds"),
            "accepted tokens/round (mlx-vlm)": "acceptance_length:.2f",
            "accepted drafts/round (mlx-vlm)": per("accepted", "rounds"),
        },
    )


def caveats(rows: list[Row]) -> list[str]:
    demo = "The demo is a small teaching model: its figures do not predict a large model's."
    notes = [demo] * any(row.get("model") == "demo" for row in rows)
    return notes + [f"Note: {SYNTHETIC_NOTICE}."] * any(row["synthetic"] for row in rows)


def footnotes(arms: list[Row]) -> list[str]:
    notes = []
    if compared := [arm for arm in arms if arm["arm"] != arm["baseline"] and arm["speedup"]]:
        over = " or, with a single prompt, ".join(sorted({a["speedup_ci_over"] for a in compared if a["speedup_ci"]}))
        over = "the repeats of a single prompt, so it says nothing of other prompts" if over == "repeats" else over
        spread = f"its interval is over {over}" if over else "an interval needs two prompts or --repeats 2"
        notes.append(f"Speed-up is paired with the same model's plain decoding; {spread}.")
    notes.append(
        "identical: outputs equal to plain decoding's. repeats: 4-grams of tokens that an output had already used."
    )
    if any(arm["batch_size"] > 1 for arm in arms):
        notes.append("A batch's tok/s is the total of its sequences.")
    changed = {(arm["kv_type"], arm["kv_type_used"]) for arm in arms if "turbo" in arm["kv_type"] and arm["trials"]}
    notes += [
        f"KV {asked} ran as {used} (keys/values)."
        for asked, used in sorted(changed)
        if "/" not in asked and "q8_0" in used
    ]
    if any(arm["verifier"] != "coupled" for arm in arms):
        notes.append("Only the coupled verifier samples the same text as plain decoding.")
    if any((arm["repeated_4grams"] or 0) >= _LOOPING for arm in arms):
        notes.append("The text loops, which inflates acceptance.")
    notes += [
        f"{arm['arm']}: {arm['timed_apart']} of {arm['trials']} trials were timed in another sitting than their "
        "baseline, so drift between the sittings is in the speed-up."
        for arm in [arm for arm in arms if arm["timed_apart"]][:8]
    ]
    left_out = sum((Counter(arm["excluded"]) for arm in arms), Counter[str]())
    notes += [f"Left out, {count} trial{'s' * (count > 1)}: {reason}" for reason, count in left_out.most_common(8)]
    return notes + caveats(arms)
