"""Figures as rows of text, for the terminal and for reports. The first row is the header."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

Row = dict[str, Any]
Table = list[tuple[str, ...]]


def figure(value: float | None, form: str = ".2f") -> str:
    return "-" if value is None else format(value, form)


def with_interval(value: float | None, interval: list[float] | None, form: str = ".2f") -> str:
    return figure(value, form) + (f" [{interval[0]:{form}}, {interval[1]:{form}}]" if interval else "")


def _bounded(key: str, form: str = ".2f") -> Callable[[Row], str]:
    return lambda row: with_interval(row[key], row[f"{key}_ci"], form)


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


def flat_row(row: Row) -> Row:
    """A number a cell: intervals as two columns, and curves as one for each position."""
    cells: Row = {}
    for key, value in row.items():
        if isinstance(value, dict):
            cells[key] = sum(value.values())
        elif key in ("survival_ci", "conditional_ci"):
            for place, band in enumerate(value, 1):
                cells |= flat_row({f"{key.removesuffix('_ci')}_{place}_ci": band})
        elif key.endswith("_ci"):
            cells |= dict(zip((f"{key[:-2]}low", f"{key[:-2]}high"), value or (None, None), strict=True))
        elif not isinstance(value, list):
            cells[key] = value
        else:
            cells |= {f"{key}_{place}": item for place, item in enumerate(value, 1)}
    return cells


def _name(arm: Row) -> str:
    """Without the block size, which has its own column."""
    return str(arm["family"] + arm["arm"].removeprefix(f"{arm['family']}, block {arm['block_size']}"))


def _speedup(arm: Row) -> str:
    is_baseline = arm["arm"] == arm["baseline"] and not arm["drafts"]
    return "baseline" if is_baseline else with_interval(arm["speedup"], arm["speedup_ci"])


def _drafts(row: Row) -> str:
    varies = row["block_size"] == "auto" or row["min_confidence"] or row.get("policy", "fixed") != "fixed"
    return f"0-{row['drafts']}" if varies else str(row["drafts"])


_ARM: dict[str, Any] = {"arm": _name, "block": "block_size", "drafts": _drafts}
_ACCEPTANCE: dict[str, Any] = {
    "accept rate": "acceptance_rate:.2f",
    "length [95%]": _bounded("acceptance_length"),
    "survival": lambda row: _curve(row["survival"]),
}


def table_rows(arms: list[Row]) -> Table:
    speed = {"tok/s": "decode_tok_s:.1f", "speed-up [95%]": _speedup}
    return tabulate(arms, _ARM | speed | _ACCEPTANCE | {"identical": "identical:.0%", "repeats": "repeated_4grams:.0%"})


def paper_rows(arms: list[Row]) -> Table:
    """The summary, narrow enough for a page."""
    speed = {"tok/s": "decode_tok_s:.1f", "speed-up [95%]": _speedup, "accept rate": "acceptance_rate:.2f"}
    return tabulate(arms, _ARM | speed | {"length [95%]": _bounded("acceptance_length"), "identical": "identical:.0%"})


def survival_rows(arms: list[Row]) -> Table:
    places = [
        {"arm": arm["arm"], "position": at + 1}
        | {key: (arm[key][at:] or [None])[0] for key in ("survival", "survival_ci", "conditional", "conditional_ci")}
        for arm in arms
        for at in range(len(arm["survival"]))
    ]
    curves = {f"{kind} [95%]": _bounded(kind) for kind in ("survival", "conditional")}
    return tabulate(places, {"arm": "arm", "position": "position", **curves})


def group_rows(groups: list[Row], arms: list[Row]) -> Table:
    """As Spec-Bench's leaderboard has it: an arm's speed-up in each group, and then its figures over all."""
    speedups = {(row["arm"], row["group"]): row["speedup"] for row in groups}

    def cell(name: str) -> Callable[[Row], str]:
        return lambda arm: figure(speedups.get((arm["arm"], name)))

    columns = {name: cell(name) for name in dict.fromkeys(row["group"] for row in groups)}
    overall = {"length": "acceptance_length:.2f", "overall [95%]": _speedup}
    return tabulate([arm for arm in arms if arm["drafts"] and groups], {"arm": "arm", **columns, **overall})


def category_rows(arms: list[Row]) -> Table:
    columns = {"category": "category", "trials": "trials", "speed-up [95%]": _speedup}
    columns |= {"interval over": lambda arm: arm["speedup_ci_over"] if arm["speedup_ci"] else "-"}
    return tabulate([arm for arm in arms if arm["drafts"]], {"arm": "arm"} | columns | _ACCEPTANCE)


def window_rows(arms: list[Row]) -> Table:
    speeds = {"tok/s over each 1,000 tokens": lambda arm: _curve(arm["tok_s_by_1000"], ".1f")}
    lengths = {"acceptance length": lambda arm: _curve(arm["length_by_1000"] if arm["drafts"] else [])}
    return tabulate([arm for arm in arms if arm["tok_s_by_1000"]], {"arm": "arm", **speeds, **lengths})


def streaming_rows(arms: list[Row]) -> Table:
    columns = {"arm": "arm", "slots": "expert_slots", "hit rate": "expert_hit_rate:.2f"}
    columns |= {"MB read/token": "expert_mb_per_token:.1f", "time waiting": "expert_wait_share:.0%"}
    return tabulate([arm for arm in arms if arm["expert_slots"]], columns)


def quality_rows(arms: list[Row]) -> Table:
    columns = {"arm": "arm", "against": "quality_reference", "KV": "kv_type_used", "tokens": "quality_tokens"}
    figures = {"KL [95%]": _bounded("kl", ".2g"), "top-1": "top1_agreement:.1%"}
    return tabulate([arm for arm in arms if arm["quality_tokens"]], columns | figures)


def score_rows(arms: list[Row]) -> Table:
    scores = {"score [95%]": _bounded("score"), "change [95%]": _bounded("score_change", "+.2f")}
    columns = {"arm": "arm", "answers": "scored", **scores, "speed-up [95%]": _speedup}
    return tabulate([arm for arm in arms if arm["scored"]], columns)


def load_rows(arms: list[Row]) -> Table:
    def percentiles(name: str, form: str) -> Callable[[Row], str]:
        return lambda arm: " / ".join(figure(arm[f"{name}_p{rank}_ms"], form) for rank in (50, 90, 99))

    columns = {"arm": "arm", "requests": "requests", "TTFT ms, p50 / p90 / p99": percentiles("ttft", ".0f")}
    speeds = {"total tok/s": "total_tok_s:.1f", "its own tok/s": "server_tok_s:.1f"}
    served = [arm for arm in arms if arm["requests"]]
    return tabulate(served, columns | {"ms a token, p50 / p90 / p99": percentiles("tpot", ".1f")} | speeds)


def rival_table(rows: list[Row]) -> Table:
    columns = {"arm": "arm", "against": "rival", "pairs": "pairs", "tok/s ratio [95%]": _bounded("tok_s_ratio")}
    return tabulate(rows, columns | {"same text": "identical:.0%"})


def exclusion_rows(arms: list[Row]) -> Table:
    rows = [{"arm": arm["arm"], "why": why, "trials": n} for arm in arms for why, n in arm["excluded"].items()]
    return tabulate(rows, {"arm": "arm", "why": "why", "trials": "trials"})


def resource_rows(arms: list[Row]) -> Table:
    counts = {"trials": "trials", "left out": lambda arm: str(sum(arm["excluded"].values()))}
    memory = {"peak resident MB": "peak_rss_mb:.0f", "peak MLX MB": "peak_mlx_mb:.0f"}
    return tabulate(arms, {"arm": "arm", **counts, "prefill s": "prefill_s:.3f", **memory})


def prediction_table(rows: list[Row]) -> Table:
    return tabulate(
        rows,
        {"arm": "family", "block": "block_size", "drafts": "drafts"}
        | {f"{phase} ms": f"{phase}_ms:.2f" for phase in ("draft", "verify", "rollback", "other", "round")}
        | ({"of which disk": "disk_ms:.2f"} if any(row["disk_ms"] for row in rows) else {})
        | {"experts": "distinct_experts:.1f", "cost": "cost:.2f", "break-even": "break_even:.2f"}
        | {"accept rate": "acceptance_rate:.2f", "from": "acceptance_from"}
        | {"predicted [95%]": lambda row: "best: " * row["best"] + _bounded("predicted_speedup")(row)}
        | {"measured": "speedup:.2f"},
    )


def paper_cost_rows(rows: list[Row]) -> Table:
    columns = {
        "arm": "family",
        "block": "block_size",
        "drafts": "drafts",
        "round ms": "round_ms:.2f",
        "cost": "cost:.2f",
    }
    speedups = {"predicted [95%]": _bounded("predicted_speedup"), "measured": "speedup:.2f"}
    return tabulate(rows, columns | {"break-even": "break_even:.2f", "accept rate": "acceptance_rate:.2f"} | speedups)


def replay_table(rows: list[Row]) -> Table:
    setting = {"arm": "family", "block": "block_size", "drafts": _drafts, "cut-off": "min_confidence:g"}
    outcome: dict[str, Any] = {"predicted speed-up": _bounded("predicted_speedup")}
    outcome |= {"counts": lambda row: "exact" if row["exact"] else "estimate"}
    return tabulate(rows, setting | {"rounds": "rounds"} | _ACCEPTANCE | outcome)


def comparison_table(rows: list[Row]) -> Table:
    return tabulate(
        rows,
        {"first": "first", "second": "second", "pairs": "pairs"}
        | {"tok/s ratio [95%]": _bounded("tok_s_ratio"), "speed-up ratio [95%]": _bounded("speedup_ratio")}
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
