"""A sweep's arms and prompts, from the config and the prompt files alone."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from mtp import MtpError
from mtp.prompt_files import MAX_PROMPTS, PromptRecord, TooManyPrompts, as_json_lines, read_json_lines, read_prompts
from mtp.prompt_files.images import COPIES, ImageFiles
from mtp.speculation import registry, verifiers

from .arms import Arm, expand, in_order
from .config import MAX_TRIALS, SweepConfig
from .config_file import Plugins
from .given_records import GIVEN, Records, file_name, saved_records
from .names import Names
from .prompt_sets import BUNDLED, chosen_prompts


def _too_many_trials(count: str) -> MtpError:
    return MtpError(f"that is {count}, and the limit is {MAX_TRIALS:,} trials; use --sample, or split the sweep")


class Outline:
    """The arms and their prompts. It opens no model and asks no server."""

    def __init__(self, config: SweepConfig, records: Records | None = None, plugins: Plugins | None = None) -> None:
        self.config, self.plugins, asked = config, plugins or {}, expand(config)
        arms = in_order(asked, config)
        self.prompt_files: dict[str, bytes] = {}  # that the run must keep, by name
        self.copies: dict[str, str] = {}  # the names of those that are copies, by their source
        self.prompts: dict[str | None, dict[int, PromptRecord]] = {}
        names, room = dict[str | None, str | None](), MAX_TRIALS
        for source in dict.fromkeys(arm.prompts for arm in arms):
            each = config.repeats * sum(arm.prompts == source for arm in arms)
            most = MAX_PROMPTS if config.sample or config.categories else min(MAX_PROMPTS, max(room, 0) // each)
            try:
                names[source], listed = self._read(source, records or {}, most)
            except TooManyPrompts:
                if most == MAX_PROMPTS:
                    raise
                raise _too_many_trials(f"over {most:,} prompts with {each:,} trials each") from None
            chosen = chosen_prompts(listed, self.source_text(names[source]), config)
            self.prompts[names[source]] = self._with_images(chosen, names[source], source, source in (records or {}))
            room -= each * len(chosen)
        self.config = config.model_copy(update={"prompts": tuple(names.get(s, s) for s in config.prompts)})
        self.arrange([arm.changed(prompts=names[arm.prompts]) for arm in asked])
        for arm in self.arms:
            if (count := len(self.prompts[arm.prompts])) < (size := max(arm.batch_size, arm.concurrency)):
                raise MtpError(f"a batch of {size} needs that many prompts, not {count}; give more, or lower it")
        if self.trials > MAX_TRIALS:
            raise _too_many_trials(f"{self.trials:,} trials")

    def arrange(self, asked: list[Arm]) -> None:
        """Gives the arms that were asked for their baselines and their names."""
        self.asked = [arm.simplified() for arm in asked]
        self.arms, self.names = in_order(self.asked, self.config), Names(self.asked, self.is_lossy)

    def plugin(self, role: registry.Role, name: str) -> Callable[..., Any]:
        return self.plugins.get(f"{role}:{name}") or registry.find(role, name)

    def is_lossy(self, arm: Arm) -> bool:
        if arm.server:
            return arm.block_size != 1 and any(s.lossy for s in self.config.servers if s.name == arm.server)
        return arm.block_size != 1 and (
            bool(arm.expert_budget) or verifiers.is_lossy(self.plugin("verifier", arm.verifier))
        )

    def _read(self, source: str | None, records: Records, most: int) -> tuple[str | None, list[PromptRecord]]:
        """What the arms call that source, and its prompts."""
        content = as_json_lines(records[source], GIVEN, most) if source and source in records else saved_records(source)
        if content is not None:
            self.prompt_files[name := file_name(content)] = content
            return name, read_json_lines(content, GIVEN, self.config.prompt_field)
        path = Path(self.config.pin(source) or BUNDLED)
        prompts = read_prompts(path, source and self.config.prompt_field, most)
        if source and path.is_file():  # a pipe has nothing left
            content = path.read_bytes()
            self.copies[source] = f"prompts/{hashlib.sha256(content).hexdigest()[:8]}/{path.name}"
            self.prompt_files[self.copies[source]] = content
        return source, prompts

    def _with_images(
        self, prompts: dict[int, PromptRecord], name: str | None, source: str | None, is_given: bool
    ) -> dict[int, PromptRecord]:
        """The prompts with the files of their images read in. The run keeps those beside its copy of the prompts."""
        files, result = ImageFiles(None if is_given else Path(self.config.pin(source) or BUNDLED)), dict(prompts)
        for index, prompt in prompts.items():
            try:
                if prompt.has_images:
                    result[index] = replace(prompt, content=files.inlined(prompt.messages))
            except MtpError as error:
                raise MtpError(f"{self.source_text(name)}, {prompt.place}: {error}") from None
        if name and (copy := self.copies.get(name, name)) in self.prompt_files and files.read:
            if name in self.copies:  # two folders may hold the same file, and other images
                digest = hashlib.sha256(copy.encode() + files.digest).hexdigest()[:8]
                moved = self.copies[name] = f"prompts/{digest}/{Path(copy).name}"
                is_shared = copy in self.copies.values()
                self.prompt_files[moved] = self.prompt_files[copy] if is_shared else self.prompt_files.pop(copy)
                copy = moved
            self.prompt_files |= {f"{copy}{COPIES}/{key}": content for key, content in files.read.items()}
        return result

    def source_text(self, source: str | None) -> str:
        return GIVEN if source in self.prompt_files else str(source or BUNDLED)

    @property
    def trials(self) -> int:
        turns = {key: sum(1 + len(p.later_turns) for p in some.values()) for key, some in self.prompts.items()}
        return int(self.config.repeats) * sum(turns[arm.prompts] for arm in self.arms)
