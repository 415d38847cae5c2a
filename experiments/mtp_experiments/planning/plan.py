"""Everything about a sweep that can be checked and decided before a model is loaded."""

import hashlib
import inspect
import json
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mtp import MtpError
from mtp.engine.prompts import encode
from mtp.engine.request import checked_block_size, needs_head
from mtp.engine.vocabularies import check_draft_model, same_tokens
from mtp.model import resolve, resolve_savings
from mtp.prompt_files import MAX_PROMPTS, PromptRecord, TooManyPrompts, as_json_lines, read_json_lines, read_prompts
from mtp.speculation import registry
from mtp.speculation.registry import ROLES
from mtp_kernels.backends import BACKENDS
from mtp_runtime.checkpoint import Checkpoint
from mtp_runtime.footprint import weight_bytes
from mtp_runtime.read.opening import open_checkpoint
from mtp_runtime.write.siblings import check_siblings

from .arms import Arm, Names, expand, in_order
from .config import MAX_TRIALS, SweepConfig
from .config_file import Plugins
from .given_records import GIVEN, Records, file_name, saved_records
from .prompt_sets import BUNDLED, chosen_prompts, filler, following, token_ids

_CALIBRATED_UNITS = 4
_NOT_IN_RESULTS = ("out", "scheduler")


class Entry(NamedTuple):
    """An arm, as a unit runs it."""

    arm: Arm
    names: dict[str, Any]  # the columns that say which arm a trial is of
    weights: int  # bytes
    record: int = 0
    calibrate: int = 0
    reference: "Entry | None" = None  # the arm that it is scored against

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

    return sum({copy(entry.arm): entry.weights for entry in entries}.values())


def _too_many_trials(count: str) -> MtpError:
    return MtpError(f"that is {count}, and the limit is {MAX_TRIALS:,} trials; use --sample, or split the sweep")


class Outline:
    """The arms and prompts, from the config and the prompt files alone."""

    def __init__(self, config: SweepConfig, records: Records | None = None) -> None:
        self.config, arms = config, expand(config)
        self.prompt_files: dict[str, bytes] = {}  # that the run must keep, by name
        self.prompts: dict[str | None, dict[int, PromptRecord]] = {}
        names, room = dict[str | None, str | None](), MAX_TRIALS
        for source in dict.fromkeys(config.prompts):
            each = config.repeats * sum(arm.prompts == source for arm in arms)
            most = MAX_PROMPTS if config.sample or config.categories else min(MAX_PROMPTS, max(room, 0) // each)
            try:
                names[source], listed = self._read(source, records or {}, most)
            except TooManyPrompts:
                if most == MAX_PROMPTS:
                    raise
                raise _too_many_trials(f"over {most:,} prompts with {each:,} trials each") from None
            self.prompts[names[source]] = chosen = chosen_prompts(listed, self._label(names[source]), config)
            room -= each * len(chosen)
        self.config = config.model_copy(update={"prompts": tuple(names[source] for source in config.prompts)})
        self.arms = list(dict.fromkeys(arm.changed(prompts=names[arm.prompts]) for arm in arms))
        if (fewest := min(map(len, self.prompts.values()))) < (largest := max(config.batch_size)):
            raise MtpError(f"a batch of {largest} needs that many prompts, not {fewest}; give more, or lower it")
        if self.trials > MAX_TRIALS:
            raise _too_many_trials(f"{self.trials:,} trials")

    def _read(self, source: str | None, records: Records, most: int) -> tuple[str | None, list[PromptRecord]]:
        """What the arms call that source, and its prompts."""
        content = as_json_lines(records[source], GIVEN, most) if source and source in records else saved_records(source)
        if content is None:
            return source, read_prompts(Path(source or BUNDLED), source and self.config.prompt_field, most)
        self.prompt_files[name := file_name(content)] = content
        return name, read_json_lines(content, GIVEN, self.config.prompt_field)

    def _label(self, source: str | None) -> str:
        return GIVEN if source in self.prompt_files else str(source or BUNDLED)

    @property
    def trials(self) -> int:
        turns = {key: sum(1 + len(p.later_turns) for p in some.values()) for key, some in self.prompts.items()}
        return int(self.config.repeats) * sum(turns[arm.prompts] for arm in self.arms)


class Plan(Outline):
    """An outline that has been checked against the checkpoints' headers."""

    def __init__(
        self, config: SweepConfig, plugins: Plugins, profiled: bool = False, records: Records | None = None
    ) -> None:
        super().__init__(config, records)
        self.plugins, self._profiled = plugins, profiled
        self._checkpoints: dict[tuple[Any, ...], Checkpoint] = {}
        self.arms = in_order([self._settled(arm) for arm in self.arms], config.control)
        if config.record and all(arm.block_size == 1 for arm in self.arms):
            raise MtpError("no arm drafts, so there is nothing to record; give a drafter and a block size above 1")
        self._prompts_digest = self._check_prompts()
        names = Names(self.arms)
        self.entries = [
            Entry(
                arm,
                {"arm": names(arm), "arm_index": at, "baseline": names(arm.baseline), "family": names.family(arm)},
                self._weights(arm),
            )
            for at, arm in enumerate(self.arms)
        ]
        if config.quality:
            self._check_reference()

    def _weights(self, arm: Arm) -> int:
        """The bytes that its weights take. It also checks the arm's KV type and expert cache against its model."""
        loaded = (self.checkpoint(arm), arm.backend, str(arm.dtype))
        return weight_bytes(*loaded, resolve_savings(*loaded, arm.kv_type, arm.expert_cache)[1])

    def _check_reference(self) -> None:
        first = self.arms[0]
        if all(arm.loading == first.loading for arm in self.arms):
            raise MtpError("--quality has nothing to compare with the first arm; sweep the model, dtype or KV type")
        for other in {arm.model: self.checkpoint(arm) for arm in self.arms}.values():
            if not same_tokens(self.checkpoint(first), other):
                raise MtpError(f"{other.path} has other tokens than the first arm's model; drop --quality")

    def _open(self, model: str, head: str | None = None, norms: str = "auto", wiring: str = "auto") -> Checkpoint:
        if (key := (model, head, norms, wiring)) not in self._checkpoints:
            self._checkpoints[key] = open_checkpoint(resolve(model), head and resolve(head), norms, wiring)
        return self._checkpoints[key]

    def checkpoint(self, arm: Arm) -> Checkpoint:
        """The arm's checkpoint; for a cast, the one that it is made from."""
        return self._open(arm.model, arm.head, arm.head_norms, arm.head_wiring)

    def _settled(self, arm: Arm) -> Arm:
        checkpoint = self.checkpoint(arm)
        if arm.cast and (checkpoint.format == "gguf" or checkpoint.dtype != "bfloat16"):
            raise MtpError(
                f"{checkpoint.path} is not a BF16 safetensors model, so it has no FP16 sibling; drop --derive-sibling"
            )
        chosen = {role: getattr(arm, role) or "head" for role in ROLES}
        found = {role: self.plugins.get(f"{role}:{name}") or registry.find(role, name) for role, name in chosen.items()}
        if arm.draft_model:
            check_draft_model(checkpoint, self._open(arm.draft_model))
        size = checked_block_size(checkpoint, arm.block_size, needs_head(found["drafter"]))
        return arm.changed(dtype=arm.dtype or checkpoint.dtype, block_size=size)

    def _check_prompts(self) -> str:
        """Tokenizes every turn. Returns a digest of them all."""
        digest = hashlib.sha256()
        for arm in {(a.model, a.prompts, a.context_length, a.raw, a.thinking): a for a in self.arms}.values():
            prompts = list(self.prompts[arm.prompts].values())
            for place, prompt in enumerate(prompts):
                padding = filler(prompts, place, arm.context_length) if arm.context_length else ""
                try:
                    ids = token_ids(self.checkpoint(arm), arm, prompt, prompt.content, padding)
                    for turn in filter(None, prompt.later_turns):  # one that is too long by itself
                        encode(self.checkpoint(arm), turn, raw=True)
                except MtpError as error:
                    raise MtpError(f"{self._label(arm.prompts)}, {prompt.place}: {error}") from error
                digest.update(json.dumps([ids, prompt.category, prompt.later_turns]).encode())
            digest.update(json.dumps(list(self.prompts[arm.prompts])).encode())
        return digest.hexdigest()

    def check_siblings(self, say: Callable[[str], None]) -> None:
        """Reads both siblings of each named pair whole."""
        for arm in {(arm.original, arm.model): arm for arm in self.arms if arm.model != arm.original}.values():
            say("checking that the FP16 sibling is the cast of the BF16 one")
            check_siblings(self.checkpoint(arm.changed(model=arm.original)), self.checkpoint(arm))

    @property
    def resolved(self) -> dict[str, Any]:
        """A config that repeats the run."""
        sizes = self.config.block_size or sorted({arm.block_size for arm in self.arms if arm.block_size})
        backends = list(dict.fromkeys(arm.backend for arm in self.arms))
        explicit = {"block_size": list(sizes), "backend": backends if len(backends) > 1 else backends[0]}
        if not self.config.block_size and len({self.checkpoint(arm).head is None for arm in self.arms}) > 1:
            del explicit["block_size"]  # the default differs from model to model
        return self.config.as_written() | explicit | dict.fromkeys(_NOT_IN_RESULTS)

    def _foreign_code(self) -> list[str]:
        """Digests of the packages' roles in use. One from a notebook can change unseen, so it never resumes."""
        names = {(role, name) for role in ROLES for name in getattr(self.config, role) if name}
        found = (registry.find(role, name) for role, name in sorted(names) if not registry.is_built_in(role, name))
        if self.plugins:
            return [uuid.uuid4().hex]
        files = (getattr(inspect.getmodule(code), "__file__", None) for code in found)
        return [hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in files if file and Path(file).is_file()]

    @property
    def identity(self) -> dict[str, Any]:
        """What must be equal for two runs to share trials."""
        from ..storage.migrations import identifying  # late, so that bad input is refused without waiting for pandas

        arms = identifying([asdict(arm) for arm in self.arms])
        axes = {key: list(dict.fromkeys(arm[key] for arm in arms)) for key in arms[0]}
        rest = {key: getattr(self.config, key) for key in ("repeats", "seed", "fresh_process", "record", "quality")}
        return (
            axes
            | rest
            | {
                "drafter, verifier or policy": self._foreign_code(),
                "set of prompts": self._prompts_digest,
                "checkpoint": sorted({checkpoint.digest for checkpoint in self._checkpoints.values()}),
                "list of arms": hashlib.sha256(json.dumps(arms).encode()).hexdigest(),
            }
        )

    def turns_in_memory(self, budget: float) -> list[list[Entry]]:
        """The arms in groups whose models fit in memory together. Each model has all of its arms in one."""
        by_model: dict[tuple[Any, ...], list[Entry]] = defaultdict(list)
        for entry in self.entries:
            by_model[entry.arm.loading].append(entry)
        turns: list[list[Entry]] = [[]]
        for entries in by_model.values():
            if turns[-1] and weight_of(turns[-1] + entries) > max(budget, weight_of(turns[-1])):
                turns.append([])
            turns[-1] += entries
        return turns

    def _with_studies(self, entries: Sequence[Entry], record: bool, calibrate: bool) -> list[Entry]:
        """Assigns the untimed passes: a family's deepest fixed arm traces and calibrates, and plain arms are scored."""
        families: dict[Arm, list[Arm]] = defaultdict(list)
        for arm in (entry.arm for entry in entries if entry.arm.drafter):
            families[arm.family].append(arm)
        traced, studies = self.config.record or 0, dict[Arm, dict[str, Any]]()
        for arm in (entry.arm for entry in entries if record and self.config.quality):
            if arm == arm.baseline and arm.loading != self.arms[0].loading:
                studies[arm] = {"reference": self.entries[0]}
        for arms in families.values():
            lead = max(arms, key=lambda arm: (arm.policy == "fixed", -arm.min_confidence, arm.block_size))
            deepest = max(traced, *((arm.block_size or 1) - 1 for arm in arms))
            studies[lead] = {"record": traced * record, "calibrate": deepest * calibrate * (lead.batch_size == 1)}
        return [entry._replace(**studies.get(entry.arm, {})) for entry in entries]

    def units(self, resident: Sequence[Entry], done: Mapping[tuple[str, int, int, int], str]) -> Iterator[Unit]:
        """Those that are left. `done` has the answers of finished trials, by arm, prompt, turn and repeat."""
        for source, chosen in self.prompts.items():
            entries, prompts = [entry for entry in resident if entry.arm.prompts == source], list(chosen.values())
            longest = max((entry.arm.context_length or 0 for entry in entries), default=0)
            forms = {(a, b): self._with_studies(entries, a, b) for a in (False, True) for b in (False, True)}
            for repeat in range(self.config.repeats if entries else 0):
                for place, (index, prompt) in enumerate(chosen.items()):
                    studied = forms[not repeat, repeat * len(prompts) + place < _CALIBRATED_UNITS]
                    padding = filler(prompts, place, longest) if longest else ""
                    companions = following(prompts, place, max(self.config.batch_size) - 1)
                    unit = Unit(studied, index, prompt, repeat, padding, self.config.seed, companions, self._profiled)
                    keys = ((entry.name, index, turn, repeat) for entry, turn in unit.missing)
                    unit.done = {(key[0], key[2]): done[key] for key in keys if key in done}
                    if unit.missing:
                        yield unit
