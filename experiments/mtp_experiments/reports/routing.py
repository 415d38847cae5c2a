"""A run's routing as tables, for the terminal and for reports."""

from typing import NamedTuple

from mtp.terminal import print_json, print_table, printable

from ..analysis.expert_caches import POLICIES
from ..analysis.routing import RoutingFigures, Row
from .notes import caveats
from .tables import Table, figure, tabulate, with_interval

_JSON_VERSION = 1
_SHOWN = (1, 2, 3, 4, 6, 8, 12, 16)  # block sizes and distances; the JSON and the CSV files have all


class RoutingTable(NamedTuple):
    title: str
    rows: Table
    note: str


def _bounded(rows: list[Row], key: str, form: str) -> list[Row]:
    return [row | {key: with_interval(row[key], row[f"{key}_ci"], form)} for row in rows]


def _caches(rows: list[Row]) -> Table:
    joined: dict[tuple[str, str, int], Row] = {}
    for row in rows:
        figures = f"{figure(row['hit_rate'])}, {figure(row['mb_per_token'], '.1f')}"
        joined.setdefault((row["model"], row["arm"], row["slots"]), dict(row))[row["policy"]] = figures
    columns = {name.upper() if len(name) == 3 else name: name for name in POLICIES}
    return tabulate(list(joined.values()), {"arm": "arm", "slots": "slots", "MB": "memory_mb:.0f", **columns})


def _cells(rows: list[Row], columns: dict[str, str]) -> Table:
    """A column with no format holds a whole number, or text."""
    return tabulate(rows, {"arm": "arm", **columns})


def routing_tables(found: RoutingFigures) -> dict[str, RoutingTable]:
    """Those that have rows, by the names of their files."""
    chance = {"chance": "chance:.2f", "chance at this load": "chance_at_load:.2f"}
    blocks = _bounded([row for row in found.blocks if row["tokens"] in _SHOWN], "distinct_experts", ".2f")
    overlap = _bounded([row for row in found.overlap if row["distance"] in _SHOWN], "overlap", ".2f")
    load = {"layer": "layer", "used": "used", "effective": "effective:.1f", "busiest": "busiest:.0%"}
    load |= {"overlap": "overlap:.2f", "largest weight": "largest_weight:.2f"}
    rejected = {"rows": "rows:.2f", "distinct": "distinct_experts:.1f", "MB/token": "mb_per_token:.1f"}
    rejected |= {"for rejected drafts": "rejected_mb_per_token:.1f", "share [95%]": "rejected_share"}
    every = {
        "blocks": RoutingTable(
            "Distinct experts",
            _cells(blocks, {"tokens": "tokens", "distinct [95%]": "distinct_experts", **chance}),
            "In a layer, for neighbouring tokens of the answers. Chance is for tokens that choose independently: "
            "evenly, or with each expert as popular as it was here.",
        ),
        "overlap": RoutingTable(
            "Overlap by distance",
            _cells(overlap, {"distance": "distance", "overlap [95%]": "overlap", **chance}),
            "The share of a token's experts that the token so many places later has too.",
        ),
        "layers": RoutingTable(
            "Load by layer",
            _cells(found.layers, load),
            "effective: as many experts, evenly used, would have the load's entropy. busiest: the share of tokens "
            "that the most used expert gets. overlap: with the next token.",
        ),
        "rejected": RoutingTable(
            "Experts of rejected drafts",
            _cells(_bounded(found.rejected, "rejected_share", ".2f"), rejected),
            "A round's rows and distinct experts a layer, and the bytes of those that only its rejected drafts chose.",
        ),
        "caches": RoutingTable(
            "Expert caches, replayed",
            _caches(found.caches),
            "Hit rate, and MB read a token, in decoding. Each layer has that many slots, and nothing is read ahead.",
        ),
    }
    return {name: table for name, table in every.items() if len(table.rows) > 1}


def show(found: RoutingFigures, json: bool) -> None:
    first = found.arms[0]
    if json:
        distinct = {str(row["tokens"]): row["distinct_experts"] for row in first.blocks()}
        shape = {"experts": first.experts, "experts_per_token": first.top_k, "tokens": first.tokens}
        summary = {"format_version": _JSON_VERSION, **first.about, **shape, "distinct_experts": distinct}
        return print_json(summary | found.tables)
    tables = routing_tables(found)
    for model, arm in {arm.about["model"]: arm for arm in found.arms}.items():
        print(printable(f"{model}: {arm.top_k} of {arm.experts} experts a token, in {len(arm.layers.numbers)} layers"))
    for table in tables.values():
        print(f"\n{table.title}")
        print_table(table.rows, right_from=1, keys=2)
        print(table.note)
    for text in caveats([arm.about for arm in found.arms]):
        print(text)
