"""Settings that cannot go together, or that would have no effect."""

from collections.abc import Collection, Iterator

from mtp.speculation import parameters

from ..axes import AXES, WORKLOAD
from .config import SweepConfig

Conflict = tuple[str, object, str]  # the key to point at, whether it is present, and the message
SCORERS = ("exact", "number", "edit", "tool_call", "auto")


def _of_arms(config: SweepConfig) -> Iterator[Conflict]:
    unpaired = any(not pair.float16 for pair in config.siblings or ()) and not config.derive_sibling
    drafters = {name and parameters.split(name)[0] for name in config.drafter}
    yield "siblings", config.model and config.siblings, "both model and siblings are set; keep one of them"
    yield "siblings", unpaired, "siblings names no float16 model; name one, or use --derive-sibling to make it"
    yield (
        "dtype",
        any(config.dtype) and (config.siblings or config.derive_sibling),
        "dtype would make both siblings run alike; drop it, or name one model",
    )
    yield (
        "drafter",
        "model" in drafters and not all(config.draft_model),
        "the drafter `model` needs a draft_model; name one",
    )
    yield (
        "draft_model",
        any(config.draft_model) and not drafters & {None, "model"},
        "no arm would use draft_model; add `model` to the drafters",
    )
    yield (
        "record",
        config.record and any(config.temperature) and set(config.verifier) != {"coupled"},
        "only the coupled verifier's text can be replayed at other block sizes; drop record or the other verifiers",
    )


def _of_servers(config: SweepConfig) -> Iterator[Conflict]:
    names = [server.name for server in config.servers]
    yield "servers", len(set(names)) < len(names), "two servers have one name; rename one"
    yield "scheduler", config.scheduler, "a cluster's workers would disturb each other on a server; drop scheduler"
    yield "context_length", any(config.context_length), "a server has its own tokenizer; drop context_length"
    for server in config.servers:
        yield "servers", server.url and server.urls, f"the server {server.name} has both url and urls; keep one"
        others = {None, *names} - {server.name}
        yield "servers", server.against not in others, f"{server.name} is against no other server; name one"
    if config.parts:
        return
    own = [key for key in AXES if key not in (*WORKLOAD, "block_size")]
    unused = [key for key in own if getattr(config, key) != (AXES[key].default,)]
    studies = ("derive_sibling", "quality", "tokens", "record", "record_routing", "fresh_process")
    unused += [key for key in studies if getattr(config, key)]
    for key in unused:
        yield key, True, f"no request can carry {key}; start the server with it, or name a model to run here too"
    fixed = {size for server in config.servers for size in server.urls or ()}
    is_lost = all(server.urls for server in config.servers) and not fixed.issuperset(config.block_size or ())
    yield "block_size", is_lost, "no server has an address for that block size; add one to its urls"


def _all(config: SweepConfig, plugins: Collection[str], own_score: bool) -> Iterator[Conflict]:
    parts, labels = [part for _, part in config.parts], [label for label, _ in config.parts]
    yield "arms", len(set(labels)) < len(labels), "two arms have one name; rename one"
    for label, part in config.parts:
        for key, present, message in _of_arms(part):
            yield ("arms", present, f"in the arm {label}, {message}") if label else (key, present, message)
    for key in ("draft_drafter", "draft_head", "draft_bits"):
        is_unused = any(any(getattr(p, key)) for p in parts) and not any(any(p.draft_model) for p in parts)
        yield key, is_unused, f"{key} is for a draft model; name one in draft_model"
    yield (
        "prompt_field",
        config.prompt_field and not any(any(part.prompts) for part in (config, *parts)),
        "prompt_field names a field of a prompt file, and there is none; give one in prompts",
    )
    yield (
        "fresh_process",
        plugins and (config.fresh_process or config.scheduler),
        "another process cannot get a class from this one; offer it as an entry point, as docs/extending.md says",
    )
    yield (
        "score",
        config.score and config.score not in SCORERS and not own_score,
        f"unknown score {config.score!r:.40}; use {', '.join(SCORERS)}, or pass run_sweep a function",
    )
    loaded = [*parts, config] if not config.servers else [p for p in parts if p.concurrency != config.concurrency]
    yield (
        "concurrency",
        any(max(part.concurrency) > 1 for part in loaded),
        "concurrency is for servers; give one with --server, or use batch_size",
    )
    if config.servers:
        yield from _of_servers(config)


def conflicts(config: SweepConfig, plugins: Collection[str], own_score: bool) -> Iterator[tuple[str, str]]:
    """Each one's key and message."""
    return ((key, message) for key, present, message in _all(config, plugins, own_score) if present)
