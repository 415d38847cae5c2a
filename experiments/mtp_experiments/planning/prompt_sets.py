"""Which prompts a sweep uses, and what each turn of one sends."""

import itertools
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mtp import MtpError
from mtp.engine.prompts import MOST_TO_CUT, encode, tokenizer_of
from mtp.model import checked_ids
from mtp.prompt_files import Content, Messages, PromptRecord
from mtp_runtime.checkpoint import Checkpoint
from mtp_runtime.vision.parts import image_parts, parts_of, text_of
from mtp_runtime.vision.placing import images_of, spliced, with_images

from .arms import Arm
from .config import SweepConfig

BUNDLED = Path(__file__).parent / "prompts.jsonl"
_LONGEST_TOKEN = 256  # characters; no run of ordinary tokens has more on average


def stratified(categories: Sequence[str], count: int, seed: int) -> list[int]:
    """Indices, ascending: one of each category while they last, and then each category in proportion."""
    members: dict[str, list[int]] = defaultdict(list)
    chance = random.Random(seed)
    for index in chance.sample(range(len(categories)), len(categories)):
        members[categories[index]].append(index)
    turns = [
        ((rank + 0.5) / len(some) if rank else 0, chance.random(), index)
        for some in members.values()
        for rank, index in enumerate(some)
    ]
    return sorted(index for *_, index in sorted(turns)[:count])


def chosen_prompts(listed: Sequence[PromptRecord], source: object, config: SweepConfig) -> dict[int, PromptRecord]:
    """By their place in the file. A category is spelt as it first appears, whatever its letter case later."""
    spelling = dict[str, str]()
    categories = [spelling.setdefault(prompt.category.casefold(), prompt.category) for prompt in listed]
    names = [
        name
        for text in config.categories or ()
        for name in ([text] if text.casefold() in spelling else text.split(","))
    ]
    wanted = {name.strip().casefold() for name in names}
    if missing := wanted - spelling.keys():
        raise MtpError(f"{source} has no category {min(missing)!r:.60}; it has {', '.join(spelling.values()):.300}")
    kept = [index for index, category in enumerate(categories) if not wanted or category.casefold() in wanted]
    if config.sample:
        kept = [kept[at] for at in stratified([categories[index] for index in kept], config.sample, config.seed)]
    later = slice(config.max_turns and config.max_turns - 1)
    return {at: replace(listed[at], category=categories[at], later_turns=listed[at].later_turns[later]) for at in kept}


def _messages(content: Any) -> Messages:
    """Text or messages as messages. Token ids have none."""
    if isinstance(content, str):
        return [{"role": "user", "content": content}]
    return [message for message in content if isinstance(message, dict)]


def conversation(prompt: PromptRecord, answers: Sequence[str], raw: bool) -> Content:
    """The prompt up to the turn that follows those answers."""
    if not answers:
        return prompt.content
    exchanges = list(zip(answers, prompt.later_turns, strict=False))
    if isinstance(prompt.content, str) and (raw or prompt.raw):
        return prompt.text + "".join(f"{answer}\n\n{turn}" for answer, turn in exchanges)
    messages = _messages(prompt.content)
    for answer, turn in exchanges:
        messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": turn}]
    return messages


def following(prompts: Sequence[PromptRecord], place: int, count: int) -> list[PromptRecord]:
    """The prompts after that one, going round."""
    return [prompts[(place + step) % len(prompts)] for step in range(1, count + 1)]


def filler(prompts: Sequence[PromptRecord], place: int, tokens: int) -> str:
    """The text of the prompts after that one, going round, for padding it: at least that many tokens, if there are."""
    parts, size = [], 0
    for prompt in itertools.chain(prompts[place + 1 :], prompts[: place + 1]):
        if messages := _messages(prompt.content):
            parts.append(
                " ".join(text_of(message["content"]) for message in messages)[: _LONGEST_TOKEN * tokens] + "\n\n"
            )
            size += len(parts[-1])
        if size > 8 * tokens:
            break
    return "".join(parts)


def _with_first_words(content: Content, words: str) -> Content:
    if isinstance(content, str):
        return words
    messages = _messages(content)
    first = next((at for at, message in enumerate(messages) if message["role"] == "user"), 0)
    images = image_parts(messages[first : first + 1])
    said = [*images, *parts_of(words)] if images else words
    return [message | {"content": said} if at == first else message for at, message in enumerate(messages)]


def _shared(*sequences: Sequence[int]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda ids: len(set(ids)) == 1, zip(*sequences, strict=False)))


def token_ids(checkpoint: Checkpoint, arm: Arm, prompt: PromptRecord, content: Content, padding: str) -> list[int]:
    """A turn's ids. `context_length` pads or cuts the start of the first user message, so that the opening has it."""

    def ids_of(text: Content) -> list[int]:
        most = MOST_TO_CUT if arm.context_length else None
        ids = encode(checkpoint, text, arm.raw or prompt.raw, arm.thinking, prompt.variables, most)
        return with_images(list(ids), images_of(ids))

    ids, opening = ids_of(content), prompt.content
    if arm.context_length:
        if arm.context_length > checkpoint.config.context:
            raise MtpError(f"context_length is beyond the model's {checkpoint.config.context} tokens; lower it")
        if prompt.is_ids:
            raise MtpError("token ids are used as they are, so context_length cannot pad or cut them; drop it")
        first = ids if content == opening else ids_of(opening)
        others = [ids_of(_with_first_words(opening, words)) for words in ("a", "1")]
        start, frame = _shared(first, *others), len(others[0]) - 1
        if arm.context_length <= frame:
            raise MtpError(f"the rest of the chat takes {frame} tokens, so context_length must be more than that")
        pool = itertools.cycle(tokenizer_of(checkpoint).encode(padding, add_special=False))
        missing = arm.context_length - len(first)
        ids = spliced(ids, start, start + max(0, -missing), itertools.islice(pool, max(0, missing)))
    return checked_ids(checkpoint, ids)
