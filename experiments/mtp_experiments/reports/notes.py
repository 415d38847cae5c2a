"""What a reader of a run's figures must be told."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from mtp_runtime.checkpoint import SYNTHETIC_NOTICE

from ..analysis.statistics import FEWEST, WIDEST

Row = dict[str, Any]
_LOOPING, _MOST = 0.3, 8
WITHHELD = f"An interval is withheld if it has under {FEWEST} prompts or repeats, or spans a factor of over {WIDEST}."


def caveats(rows: list[Row]) -> list[str]:
    """What no table may go without."""
    notes = {
        "The demo is a small teaching model: its figures do not predict a large model's.": "demo"
        in {row.get("model") for row in rows},
        f"Note: {SYNTHETIC_NOTICE}.": any(row["synthetic"] for row in rows),
        "A lossy arm's text is not distributed as the target's.": any(row.get("lossy") for row in rows),
    }
    return [text for text, applies in notes.items() if applies]


def _of_speedups(arms: list[Row]) -> Iterator[str]:
    if compared := [arm for arm in arms if arm["arm"] != arm["baseline"] and arm["speedup"]]:
        over = " or, with a single prompt, ".join(sorted({a["speedup_ci_over"] for a in compared if a["speedup_ci"]}))
        over = "the repeats of a single prompt, so it says nothing of other prompts" if over == "repeats" else over
        yield (
            "Speed-up is paired with the same model's plain decoding"
            + f"; its interval is over {over}" * bool(over)
            + "."
        )
        yield from [WITHHELD] * (not all(arm["speedup_ci"] for arm in compared))
    for arm in [arm for arm in arms if arm["drafts"] and arm["arm"] == arm["baseline"]][:_MOST]:
        yield f"{arm['arm']} has no speed-up, as its server has no address for block 1."
    for arm in [arm for arm in arms if arm["timed_apart"]][:_MOST]:
        yield (
            f"{arm['arm']}: {arm['timed_apart']} of {arm['trials']} trials were timed in another sitting than their "
            "baseline, so drift between the sittings is in the speed-up."
        )


def _of_settings(arms: list[Row]) -> Iterator[str]:
    if any(max(arm["batch_size"], arm["concurrency"]) > 1 for arm in arms):
        yield "A batch's tok/s is the total of its sequences."
    if any(arm["tree_nodes"] for arm in arms):
        yield "A tree's block size bounds its depth, and its acceptance rate is over all its nodes."
    if any(arm["routing_recorded"] for arm in arms):
        yield "Routing was recorded while the trials were timed, which adds a little to each pass."
    changed = {(arm["kv_type"], arm["kv_type_used"]) for arm in arms if "turbo" in arm["kv_type"] and arm["trials"]}
    for asked, used in sorted(changed):
        yield from [f"KV {asked} ran as {used} (keys/values)."] * ("/" not in asked and "q8_0" in used)
    if any(arm["verifier"] != "coupled" and arm["temperature"] for arm in arms):
        yield "Only the coupled verifier samples the same text as plain decoding."
    if any((arm["repeated_4grams"] or 0) >= _LOOPING for arm in arms):
        yield "The text loops, which inflates acceptance."
    for arm in [arm for arm in arms if arm["memory_lost"]][:_MOST]:
        yield (
            f"{arm['arm']}: in {arm['memory_lost']} of {arm['trials']} trials the drafter lacked some earlier answers, "
            "as the run was resumed or spread over processes; run it in one go for its true acceptance."
        )


def _of_servers(arms: list[Row]) -> Iterator[str]:
    served = [arm for arm in arms if arm["server"] and arm["trials"]]
    if served:
        yield "A server's times are taken on the client. A dash is what it does not report."
    for name, arm in {arm["server"]: arm for arm in served}.items():
        facts = (f"dialect {arm['server_dialect']}", arm["server_version"], arm["server_model"], arm["server_note"])
        yield f"{name}: {'; '.join(filter(None, facts))}."
    remarks = [(arm["arm"], text, count) for arm in arms for text, count in arm["remarks"].items()]
    for name, text, count in remarks[: 2 * _MOST]:
        yield f"{name}, {count} trial{'s' * (count > 1)}: {text}."


def footnotes(arms: list[Row]) -> list[str]:
    key = "identical: outputs equal to plain decoding's. repeats: 4-grams of tokens that an output had already used."
    left_out = sum((Counter(arm["excluded"]) for arm in arms), Counter[str]()).most_common(_MOST)
    exclusions = [f"Left out, {count} trial{'s' * (count > 1)}: {reason}" for reason, count in left_out]
    return [*_of_speedups(arms), key, *_of_settings(arms), *_of_servers(arms), *exclusions, *caveats(arms)]
