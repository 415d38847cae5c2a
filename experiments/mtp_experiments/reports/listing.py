"""What `mtp-bench` prints: the arms of a sweep that is planned, or the figures of one that has run."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from mtp.engine.profile import profile_table
from mtp.terminal import note, print_json, print_table, printable

from ..planning.arms import block_text
from ..planning.checkpoints import check_what_is_here
from ..planning.config import SweepConfig
from ..planning.outline import Outline
from . import notes, tables

if TYPE_CHECKING:
    import pandas as pd

_JSON_VERSION = 1


def show_arms(config: SweepConfig, json: bool) -> None:
    outline = Outline(config)
    names, prompts, unchecked = outline.names, sum(map(len, outline.prompts.values())), check_what_is_here(outline)
    arms = [
        {"number": number, "arm": names(arm), **asdict(arm), "block_size": block_text(arm.block_size, arm.policy)}
        | {"drafts": arm.tree_nodes or (arm.block_size and arm.block_size - 1), "lossy": outline.is_lossy(arm)}
        for number, arm in enumerate(outline.arms, 1)
    ]
    if json:
        counts = {"prompts": prompts, "trials": outline.trials, "unchecked": unchecked}
        return print_json({"format_version": _JSON_VERSION, "arms": arms, **counts})
    columns = {"number": "number", "arm": "arm", "drafts": "drafts", "back end": "backend"}
    print_table(tables.tabulate(arms, {**columns, "model": lambda arm: arm["model"] + ", cast to FP16" * arm["cast"]}))
    print(f"\narms: {len(arms)}, prompts: {prompts}, repeats: {config.repeats}, trials: {outline.trials:,}")
    if unchecked:
        print(printable(f"Not downloaded yet, so their arms are unchecked: {', '.join(unchecked)}"))


def show_run(trials: "pd.DataFrame", folder: Path, profile: bool, json: bool) -> None:
    from ..analysis.prediction import by_family, verdict
    from ..analysis.summary import counted, plain, profile_of
    from .findings import Findings

    found, ran = Findings(trials), trials[trials.status == "ok"]
    arms, predictions = found.arms, found.predictions
    for arm in arms:
        if profile and arm["trials"] and not arm["server"]:
            own = counted(trials[trials.arm == arm["arm"]])
            bandwidth = float(own.bandwidth_gb_s.mean())
            arm |= {"bandwidth_gb_s": bandwidth, "profile": profile_of(own, bandwidth * 1e9)}
        if arm["warning"]:
            note(f"warning: {arm['arm']}: {arm['warning']}")
    where = {key: " and ".join(ran[key].dropna().unique()) for key in ("backend", "simd", "machine")}
    if json:
        figures = {"arms": arms, "cost_model": [{k: plain(v) for k, v in row.items()} for row in predictions]}
        figures |= {name: rows for name, rows in {"engines": found.rivals, "groups": found.groups}.items() if rows}
        return print_json({"format_version": _JSON_VERSION, **figures, **where, "out": str(folder)})

    models, here = " and ".join(trials.original.unique()), " on {backend} ({simd})".format(**where)
    print(printable(f"{models}{here * bool(where['backend'])}, {found.prompts} prompt{'s' * (found.prompts > 1)}\n"))
    print_table(tables.table_rows(arms), right_from=1, keys=2)
    studies = (tables.load_rows, tables.window_rows, tables.streaming_rows, tables.quality_rows, tables.score_rows)
    for rows in (tables.group_rows(found.groups, arms), tables.rival_table(found.rivals), *(f(arms) for f in studies)):
        if len(rows) > 1:
            print()
            print_table(rows)
    for arm in (arm for arm in arms if "profile" in arm):
        print(printable(f"\n{arm['arm']}"))
        print_table(profile_table(arm["profile"], arm["bandwidth_gb_s"] * 1e9), right_from=1)
    verdicts = [f"Cost model, {verdict(family)}" for family in by_family(predictions)[:4]]
    saved = (
        f"Saved trials.parquet, config.yaml and plots in {folder}; `mtp-bench report {folder}` makes a page of them."
    )
    print("", *map(printable, [*notes.footnotes(arms), *verdicts, saved]), sep="\n")
