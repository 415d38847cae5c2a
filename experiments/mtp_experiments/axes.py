"""A sweep's settings, as tables from which its YAML keys, its flags, its arms and its columns are made.

An axis changes a result, and takes one value or a list to sweep. Every loading and decoding setting is one.
"""

from dataclasses import replace
from typing import Annotated, TypedDict

from mtp.settings import LOADING, MAX_BLOCK_SIZE, MODEL, PROMPTING, SAMPLING, SPECULATION, Setting, Table, table_of


class _PromptAxes(TypedDict):
    prompts: Annotated[
        str | None, Setting(None, "A JSON, Parquet, CSV or text file. Default: 24 bundled prompts.", metavar="FILE")
    ]
    context_length: Annotated[int | None, Setting(None, "Pad or cut each prompt to this many tokens.", 1)]


class _BatchAxes(TypedDict):
    batch_size: Annotated[int, Setting(1, "Prompts that are decoded together.", 1, 256)]
    concurrency: Annotated[int, Setting(1, "Requests that a server is sent at once.", 1, 256)]


class _Study(TypedDict):
    """What holds for the whole sweep."""

    derive_sibling: Annotated[bool, Setting(False, "Also run the model's FP16 cast.")]
    prompt_field: Annotated[
        str | None, Setting(None, "The field or column that holds the prompt. Default: a usual one.", metavar="NAME")
    ]
    sample: Annotated[int | None, Setting(None, "Keep this many prompts, each category in proportion.", 1)]
    max_turns: Annotated[int | None, Setting(None, "Of a prompt with several turns. Default: all.", 1)]
    repeats: Annotated[int, Setting(1, "Trials per prompt and arm.", 1, 10_000)]
    seed: Annotated[int, Setting(0, "For the order of arms, the sample and sampling.")]
    control: Annotated[bool, Setting(False, "Run plain decoding twice, to show what speed-up noise alone gives.")]
    quality: Annotated[
        bool, Setting(False, "Measure KL: of each plain arm from the first, and of each drafting arm from its target.")
    ]
    score: Annotated[
        str | None,
        Setting(None, "Score answers against the prompts' references: exact, number, edit, tool_call or auto."),
    ]
    tokens: Annotated[
        bool, Setting(False, "Note each draft's confidence, and the target's probability and entropy, untimed.")
    ]
    fresh_process: Annotated[bool, Setting(False, "Give each arm a process of its own.")]
    record: Annotated[
        int | None,
        Setting(None, "Record this many drafts at every position, for `mtp-bench replay`.", 1, MAX_BLOCK_SIZE - 1),
    ]
    record_routing: Annotated[
        bool, Setting(False, "Keep each row's experts and router weights, for `mtp-bench routing`.")
    ]
    timeout: Annotated[float, Setting(300.0, "Seconds that a server may go without sending a token.", 0.01, 86_400)]
    name: Annotated[str | None, Setting(None, "What reports and `mtp-bench runs` call this run.", metavar="TEXT")]
    scheduler: Annotated[str | None, Setting(None, "The address of a Dask scheduler to run on.", metavar="ADDRESS")]
    out: Annotated[str | None, Setting(None, "A folder for the results. Default: results/DATE-TIME.", metavar="DIR")]


class _Provenance(TypedDict):
    cast: Annotated[bool, Setting(False, "It runs an FP16 cast of `model`, made for this sweep.")]
    original: Annotated[str, Setting(MODEL.default, "The same for two siblings: the BF16 one.")]
    server: Annotated[str | None, Setting(None, "The name of the server that runs it, if one does.")]
    label: Annotated[str | None, Setting(None, "Its name in the config's `arms`, if it drafts.")]


AXES: Table = LOADING | table_of(_PromptAxes) | PROMPTING | table_of(_BatchAxes) | SAMPLING | SPECULATION
AXES["expert_cache"] = replace(AXES["expert_cache"], help=f"{AXES['expert_cache'].help} none loads them all.")
AXES["max_tokens"] = replace(AXES["max_tokens"], default=96, help="New tokens per trial at most.")
AXES["policy"] = replace(AXES["policy"], default="fixed", nullable=False)
STUDY = table_of(_Study)
CATEGORIES = Setting(None, "Keep only the prompts of these categories.", metavar="NAMES", name="categories")
TAGS = Setting(None, "Words to find the run by.", metavar="NAMES", name="tags")
# What a request asks for, whatever engine answers it.
WORKLOAD = ("prompts", "max_tokens", "raw", "thinking", "ignore_eos", *SAMPLING, "concurrency")
# What says which arm a trial is of.
ARM_SETTINGS: Table = {"model": MODEL} | table_of(_Provenance) | AXES | {"control": STUDY["control"]}
