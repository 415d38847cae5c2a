"""Everything about a sweep that can be checked and decided before a model is loaded."""

import hashlib
import inspect
import itertools
import json
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from operator import attrgetter
from pathlib import Path
from typing import Any

from mtp import MtpError
from mtp.engine.prompts import encode
from mtp.engine.vocabularies import same_tokens
from mtp.model import default_backend
from mtp.speculation import registry
from mtp.speculation.registry import ROLES
from mtp_runtime.checkpoint import Checkpoint
from mtp_runtime.footprint import size_text
from mtp_runtime.vision.placing import images_of
from mtp_runtime.write.siblings import check_siblings

from .arms import Arm
from .checkpoints import Checkpoints
from .config import SweepConfig
from .config_file import Plugins
from .given_records import Records
from .outline import Outline
from .prompt_sets import filler, following, token_ids
from .units import Entry, Unit, weight_of

_CALIBRATED_UNITS = 4
_MOST_ROUTING, _PAIR_BYTES = 8 * 10**9, 6  # a sweep's recordings are read together; a pair is an expert and its weight
_NOT_IN_RESULTS = ("out", "scheduler")


class Plan(Outline):
    """An outline that has been checked against the checkpoints' headers."""

    def __init__(
        self, config: SweepConfig, plugins: Plugins, profiled: bool = False, records: Records | None = None
    ) -> None:
        super().__init__(config, records, plugins)
        self._profiled, self._checkpoints = profiled, Checkpoints(self)
        self.arrange(
            self._where_they_fit([arm if arm.server else self._checkpoints.settled(arm) for arm in self.asked])
        )
        self.local = [arm for arm in self.arms if not arm.server]
        for key in ("record", "tokens"):
            if getattr(config, key) and all(arm.block_size == 1 for arm in self.local):
                raise MtpError("no arm drafts, so there is nothing to record; give a drafter and a block size above 1")
        self._prompts_digest = self._check_prompts()
        self.entries = [self._entry(at, arm) for at, arm in enumerate(self.arms)]
        if len({entry.name for entry in self.entries}) < len(self.entries):
            raise MtpError("two arms would have one name; give the arms and the servers names that differ")
        if config.quality:
            self._check_reference()
        if config.record_routing:
            self._check_routing_size()

    def _where_they_fit(self, arms: list[Arm]) -> list[Arm]:
        """The arms, all moved to another back end if none is named and a model is too large for the default."""
        parts, local = dict(self.config.parts), [arm for arm in arms if not arm.server]
        if any(any((*part.backend, *part.device)) for part in parts.values()):
            return arms
        for arm in {arm.loading: arm for arm in local}.values():
            if (backend := default_backend(self.checkpoint(arm), arm.dtype, arm.expert_cache)) != arm.backend:
                moved = [a.changed(backend=backend, threads=t) for a in local for t in parts[a.label].threads or [None]]
                return [*moved, *(arm for arm in arms if arm.server)]
        return arms

    def _entry(self, index: int, arm: Arm) -> Entry:
        baseline = arm.baseline if arm.baseline in self.arms else arm  # a server may have none
        names = {"arm": self.names(arm), "arm_index": index, "baseline": self.names(baseline)}
        names |= {"family": self.names.family(arm), "lossy": self.is_lossy(arm), "rival": self._rival(arm)}
        names |= {"model_commit": self._checkpoints.commits.get(arm.model, "").partition("@")[2] or None}
        weights = 0 if arm.server else self._checkpoints.weights(arm)
        return Entry(arm, names, weights, records_routing=self.config.record_routing)

    def _rival(self, arm: Arm) -> str | None:
        """The arm of another engine that a server's is compared with."""
        if not arm.server or arm.control:
            return None
        against = next(server.against for server in self.config.servers if server.name == arm.server)
        alike = (other for other in self.arms if other.workload == arm.workload)
        rival = next((other for other in alike if against in (None, other.server)), arm)
        return None if rival == arm else self.names(rival)

    def _check_reference(self) -> None:
        first, verifiers = self.local[0], {name for _, part in self.config.parts for name in part.verifier}
        if all(arm.loading == first.loading for arm in self.local) and verifiers == {"coupled"}:
            raise MtpError("--quality has nothing to compare; sweep the model, the dtype, the KV type or the verifier")
        for other in {arm.model: self.checkpoint(arm) for arm in self.local}.values():
            if not same_tokens(self.checkpoint(first), other):
                raise MtpError(f"{other.path} has other tokens than the first arm's model; drop --quality")

    def _check_routing_size(self) -> None:
        size = 0
        for arm in self.local:
            config, prompts = self.checkpoint(arm).config, self.prompts[arm.prompts].values()
            assert config.moe
            tokens = min(arm.max_tokens, config.context) * sum(1 + len(prompt.later_turns) for prompt in prompts)
            rows = tokens * self.config.repeats * (1 + arm.tree_nodes if arm.tree_nodes else arm.block_size)
            size += rows * config.expert_layers * config.moe.top_k * _PAIR_BYTES
        if size > _MOST_ROUTING:
            raise MtpError(
                f"the routing could take {size_text(size)}, and the limit is {size_text(_MOST_ROUTING)}; "
                "record fewer prompts, tokens or arms"
            )

    def checkpoint(self, arm: Arm) -> Checkpoint:
        return self._checkpoints[arm]

    def _check_prompts(self) -> str:
        """Tokenizes every turn. Returns a digest of them all."""
        digest = hashlib.sha256()
        settings = attrgetter("model", "prompts", "context_length", "raw", "thinking", "mmproj", "max_image_tokens")
        for arm in {settings(arm): arm for arm in self.local}.values():
            prompts = list(self.prompts[arm.prompts].values())
            for place, prompt in enumerate(prompts):
                padding = filler(prompts, place, arm.context_length) if arm.context_length else ""
                try:
                    ids = token_ids(self.checkpoint(arm), arm, prompt, prompt.content, padding)
                    for turn in filter(None, prompt.later_turns):  # one that is too long by itself
                        encode(self.checkpoint(arm), turn, raw=True)
                except MtpError as error:
                    raise MtpError(f"{self.source_text(arm.prompts)}, {prompt.place}: {error}") from error
                digest.update(json.dumps([ids, prompt.category, prompt.later_turns]).encode())
                if images := images_of(ids):
                    digest.update(self.checkpoint(arm).vision.digest.encode())
                    digest.update(b"".join(image.digest for image in images))
            digest.update(json.dumps(list(self.prompts[arm.prompts])).encode())
        for source in dict.fromkeys(arm.prompts for arm in self.arms if arm.server):
            for index, prompt in self.prompts[source].items():
                sent = [prompt.content, prompt.later_turns, prompt.raw, prompt.variables]
                digest.update(json.dumps([index, prompt.category, *sent]).encode())
        if self.config.score:
            answers = [(p.references, p.fields) for some in self.prompts.values() for p in some.values()]
            digest.update(json.dumps(answers).encode())
        return digest.hexdigest()

    def check_siblings(self, say: Callable[[str], None]) -> None:
        """Reads both siblings of each named pair whole."""
        for arm in {(arm.original, arm.model): arm for arm in self.arms if arm.model != arm.original}.values():
            say("checking that the FP16 sibling is the cast of the BF16 one")
            check_siblings(self.checkpoint(arm.changed(model=arm.original)), self.checkpoint(arm))

    @property
    def resolved(self) -> dict[str, Any]:
        """A config that repeats the run."""
        pins = [{"source": source, "to": to} for source, to in (self.copies | self._checkpoints.commits).items()]
        written = self.config.as_written() | dict.fromkeys(_NOT_IN_RESULTS) | {"pinned": pins or None}
        if self.config.arms or self.config.servers:
            return written
        sizes = self.config.block_size or sorted({arm.block_size for arm in self.arms if arm.block_size})
        backends = list(dict.fromkeys(arm.backend for arm in self.arms))
        explicit = {"block_size": list(sizes), "backend": backends if len(backends) > 1 else backends[0]}
        if not self.config.block_size and len({self.checkpoint(arm).head is None for arm in self.arms}) > 1:
            del explicit["block_size"]  # the default differs from model to model
        return written | explicit

    def _foreign_code(self) -> list[str]:
        """Digests of the packages' roles in use. One from a notebook can change unseen, so it never resumes."""
        parts = [part for _, part in self.config.parts]
        names = {(role, name) for role in ROLES for part in parts for name in getattr(part, role) if name}
        found = (registry.find(role, name) for role, name in sorted(names) if not registry.is_built_in(role, name))
        if self.plugins:
            return [uuid.uuid4().hex]
        files = (getattr(inspect.getmodule(getattr(code, "func", code)), "__file__", None) for code in found)
        return [hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in files if file and Path(file).is_file()]

    @property
    def identity(self) -> dict[str, Any]:
        """What must be equal for two runs to share trials."""
        from ..storage.migrations import identifying  # late, so that bad input is refused without waiting for pandas

        arms = identifying([asdict(arm) for arm in self.arms])
        axes = {key: list(dict.fromkeys(arm[key] for arm in arms)) for key in arms[0]}
        rest = {key: getattr(self.config, key) for key in ("repeats", "seed", "fresh_process", "record", "quality")}
        rest |= {key: value for key in ("tokens", "score", "record_routing") if (value := getattr(self.config, key))}
        if self.config.servers:  # an address may change between sittings
            rest["set of servers"] = [s.model_dump(include={"name", "model", "extra"}) for s in self.config.servers]
        return (
            axes
            | rest
            | {
                "drafter, verifier or policy": self._foreign_code(),
                "set of prompts": self._prompts_digest,
                "checkpoint": self._checkpoints.digests,
                "list of arms": hashlib.sha256(json.dumps(arms).encode()).hexdigest(),
            }
        )

    def turns_in_memory(self, budget: float) -> list[list[Entry]]:
        """The arms in groups whose models fit in memory together. Each model has all of its arms in one."""
        by_model: dict[tuple[Any, ...], list[Entry]] = defaultdict(list)
        for entry in (entry for entry in self.entries if not entry.arm.server):
            by_model[entry.arm.loading].append(entry)
        turns: list[list[Entry]] = [[]]
        for entries in by_model.values():
            if turns[-1] and weight_of(turns[-1] + entries) > max(budget, weight_of(turns[-1])):
                turns.append([])
            turns[-1] += entries
        return turns

    def _with_studies(self, entries: Sequence[Entry], is_first: bool, calibrate: bool) -> list[Entry]:
        """Assigns the untimed passes. A family's deepest fixed arm traces and calibrates for it, where one arm can."""
        config, studies = self.config, defaultdict[Arm, dict[str, Any]](dict)
        families: dict[Arm, list[Arm]] = defaultdict(list)
        for entry in (entry for entry in entries if not entry.arm.server):
            if (arm := entry.arm).drafter:
                families[arm.family].append(arm)
                studies[arm]["notes_tokens"] = config.tokens or (is_first and (config.quality or entry.names["lossy"]))
            elif is_first and config.quality and arm == arm.baseline and arm.loading != self.local[0].loading:
                studies[arm]["reference"] = self.entries[0]
        for arms in families.values():
            ranked = sorted(arms, key=lambda arm: (arm.policy != "fixed", arm.min_confidence, -arm.block_size))
            deepest = max(config.record or 0, *(arm.block_size - 1 for arm in arms))
            passes = {"record": (config.record or 0) * is_first, "calibrate": deepest * calibrate}
            for arm in {arm.block_size: arm for arm in reversed(ranked)}.values():
                studies[arm] |= passes | {"leads": arm == ranked[0]}
        return [entry._replace(**studies[entry.arm]) for entry in entries]

    def units(self, resident: Sequence[Entry], done: Mapping[tuple[str, int, int, int], str]) -> Iterator[Unit]:
        """Those that are left. `done` has the answers of finished trials, by arm, prompt, turn and repeat."""
        for source, chosen in self.prompts.items():
            entries, prompts = [entry for entry in resident if entry.arm.prompts == source], list(chosen.values())
            longest = max((entry.arm.context_length or 0 for entry in entries), default=0)
            widest = max((max(e.arm.batch_size, e.arm.concurrency) for e in entries), default=1)
            before = list(itertools.accumulate((1 + len(prompt.later_turns) for prompt in prompts), initial=0))
            names = {entry.names[key] for entry in entries for key in ("arm", "baseline")}
            forms = {(a, b): self._with_studies(entries, a, b) for a in (False, True) for b in (False, True)}
            for repeat in range(self.config.repeats if entries else 0):
                for place, (index, prompt) in enumerate(chosen.items()):
                    studied = forms[not repeat, repeat * len(prompts) + place < _CALIBRATED_UNITS]
                    padding = filler(prompts, place, longest) if longest else ""
                    companions = following(prompts, place, widest - 1)
                    unit = Unit(studied, index, prompt, repeat, padding, self.config.seed, companions, self._profiled)
                    keys = ((name, index, turn, repeat) for name in names for turn in unit.turns)
                    unit.done = {(key[0], key[2]): done[key] for key in keys if key in done}
                    unit.pins = {pin.source: pin.to for pin in self.config.pinned or ()}
                    unit.turns_before = before[place]
                    if unit.missing:
                        yield unit
