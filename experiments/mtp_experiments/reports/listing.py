"""What `mtp-bench` prints: the arms of a sweep that is planned, or the figures of one that has run."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from mtp.engine.profile import profile_table
from mtp.terminal import note, print_json, print_table, printable

from ..planning.arms import Names, block_text
from ..planning.config import SweepConfig
from ..planning.plan import Outline
from . import tables

if TYPE_CHECKING:
    import pandas as pd

_JSON_VERSION = 1


def show_arms(config: SweepConfig, json: bool) -> None:
    outline = Outline(config)
    names, prompts = Names(outline.arms), sum(map(len, outline.prompts.values()))
    arms = [
        {"number": number, "arm": names(arm), **asdict(arm), "block_size": block_text(arm.block_size, arm.policy)}
        | {"drafts": arm.block_size and arm.block_size - 1}
        for number, arm in enumerate(outline.arms, 1)
    ]
    if json:
        return print_json({"format_version": _JSON_VERSION, "arms": arms, "prompts": prompts, "trials": outline.trials})
    columns = {"number": "number", "arm": "arm", "drafts": "drafts", "back end": "backend"}
    print_table(tables.tabulate(arms, {**columns, "model": lambda arm: arm["model"] + ", cast to FP16" * arm["cast"]}))
    print(f"\narms: {len(arms)}, prompts: {prompts}, repeats: {config.repeats}, trials: {outline.trials:,}")


def show_run(trials: "pd.DataFrame", folder: Path, profile: bool, json: bool) -> None:
    from ..analysis.prediction import by_family, prediction_rows, verdict
    from ..analysis.summary import arm_rows, counted, plain, profile_of

    arms, ran = arm_rows(trials), trials[trials.status == "ok"]
    predictions = prediction_rows(trials, arms)
    for arm in arms:
        if profile and arm["trials"]:
            own = counted(trials[trials.arm == arm["arm"]])
            bandwidth = float(own.bandwidth_gb_s.mean())
            arm |= {"bandwidth_gb_s": bandwidth, "profile": profile_of(own, bandwidth * 1e9)}
        if arm["warning"]:
            note(f"warning: {arm['arm']}: {arm['warning']}")
    where = {key: " and ".join(ran[key].unique()) for key in ("backend", "simd", "machine")}
    if json:
        figures = {"arms": arms, "cost_model": [{k: plain(v) for k, v in row.items()} for row in predictions]}
        return print_json({"format_version": _JSON_VERSION, **figures, **where, "out": str(folder)})

    models, prompts = " and ".join(trials.original.unique()), len(trials[["prompts", "prompt_index"]].drop_duplicates())
    print(printable(f"{models} on {where['backend']} ({where['simd']}), {prompts} prompt{'s' * (prompts > 1)}\n"))
    print_table(tables.table_rows(arms), right_from=1, keys=2)
    for rows in (tables.window_rows(arms), tables.streaming_rows(arms), tables.quality_rows(arms)):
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
    print("", *map(printable, [*tables.footnotes(arms), *verdicts, saved]), sep="\n")
