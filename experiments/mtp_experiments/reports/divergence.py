"""A divergence study in the terminal."""

import itertools
from collections import Counter
from typing import Any

from mtp.terminal import print_table, printable

from .notes import caveats
from .tables import tabulate, with_interval

Row = dict[str, Any]


def _layer(row: Row) -> str:
    found = row["first_layer"]
    return f"{found['layer']} ({found['part']}), position {found['position']}" if found else "none"


_COLUMNS: dict[str, Any] = {
    "prompt": "prompt_index",
    "verdict": "verdict",
    "token": "token",
    "first chose / second chose": lambda row: " / ".join(map(repr, row["texts"] or ())) or "-",
    "logit margins": lambda row: " / ".join(f"{margin:.3g}" for margin in row["margins"] or ()) or "-",
    "first layer that differs": _layer,
    "router flips": lambda row: f"{row['router_flips']} of {row['router_choices']}" if row["router_choices"] else "-",
}


def show(rows: list[Row], siblings: list[Row]) -> None:
    for (first, second), group in itertools.groupby(rows, lambda row: (row["first"], row["second"])):
        own = list(group)
        counts, parted = Counter(row["verdict"] for row in own), [row for row in own if row["verdict"] != "same"]
        tally = f"{counts['same']} the same, {counts['rounding']} parted by rounding, {counts['bug']} by a bug"
        print(printable(f"{first} against {second}: of {len(own)} prompts, {tally}"))
        if parted:
            print_table(tabulate(parted, _COLUMNS))
        for row in [row for row in parted if row["verdict"] == "bug"][:5] or parted[:1]:
            print(f"Prompt {row['prompt_index']}, {row['verdict']}: {row['why']}.")
        print()
    if siblings:
        ratios = {
            f"{title} [95%]": lambda row, key=key: with_interval(row[f"{key}_ratio"], row[f"{key}_ratio_ci"])
            for title, key in (("tok/s", "tok_s"), ("= tokens a round", "acceptance"), ("x rounds a second", "kernels"))
        }
        print("On the same tokens, the second over the first:")
        columns: dict[str, Any] = {
            "first": "first",
            "second": "second",
            **ratios,
            "same top token": "top1_agreement:.1%",
        }
        print_table(tabulate(siblings, columns), right_from=2, keys=2)
    for note in caveats(rows):
        print(note)
