"""What a sweep hands to whatever runs it: arms, grouped by the prompt on which they are paired."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mtp.prompt_files import PromptRecord
from mtp_kernels.backends import BACKENDS

from .arms import Arm


class Entry(NamedTuple):
    """An arm, as a unit runs it."""

    arm: Arm
    names: dict[str, Any]  # the columns that say which arm a trial is of
    weights: int  # bytes
    record: int = 0  # the depths of the untimed passes
    calibrate: int = 0
    leads: bool = True  # else those passes are run only if its family's leader cannot stand for it
    reference: "Entry | None" = None  # the arm that it is scored against
    notes_tokens: bool = False
    records_routing: bool = False

    @property
    def name(self) -> str:
        return str(self.names["arm"])


@dataclass
class Unit:
    """One prompt on all the arms that are paired on it. A unit runs in one place, without a break."""

    entries: list[Entry]
    index: int
    prompt: PromptRecord
    repeat: int
    padding: str
    seed: int
    companions: list[PromptRecord] = field(default_factory=list)  # enough for the largest batch
    profiled: bool = False  # its times will be set beside the read bandwidth
    # By arm and turn: the trials that an earlier attempt finished, with their answers.
    done: dict[tuple[str, int], str] = field(default_factory=dict)
    pins: dict[str, str] = field(default_factory=dict)  # what to open for a hub id
    turns_before: int = 0  # of the earlier prompts in its repeat

    @property
    def turns(self) -> range:
        return range(1 + len(self.prompt.later_turns))

    @property
    def missing(self) -> list[tuple[Entry, int]]:
        return [(entry, turn) for turn in self.turns for entry in self.entries if (entry.name, turn) not in self.done]


def weight_of(entries: Iterable[Entry], fresh_process: bool = False) -> int:
    """The memory that their weights take. Where weights are mapped, every use of a whole file shares one mapping."""

    def copy(arm: Arm) -> Any:
        if BACKENDS[arm.backend].maps_weights and not arm.expert_cache:
            return arm.model, arm.cast
        return arm if fresh_process else arm.loading

    return sum({copy(entry.arm): entry.weights for entry in entries if not entry.arm.server}.values())
