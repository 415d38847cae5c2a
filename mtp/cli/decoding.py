"""The commands that decode: `mtp generate`, `mtp chat` and `mtp serve`."""

import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from mtp_kernels.errors import MtpError

from .. import terminal
from ..settings import BATCH_SIZE, DECODING, LOADING, MODEL, SAMPLING, Setting, only
from ..terminal import note, print_json, print_table, printable
from .flags import Json, Profile, was_given, whole_numbers, with_flags

if TYPE_CHECKING:
    from mtp_runtime.vision.images import Image

    from ..engine.generation import Generation
    from ..engine.request import Options
    from ..engine.result import Result
    from ..model import Model

PrefixCache = Annotated[int, Option(min=0, max=10**9, help="Memory for the states of earlier turns; 0 keeps none.")]
Images = Annotated[
    list[str] | None, Option("--image", metavar="FILE", help="An image, to go before the question. Repeatable.")
]
_PREFIX_CACHE_MB = 2000
_NOT_IN_CHAT = ("raw", "ignore_eos", "record_routing")


def _settings(*left_out: str, **defaults: Any) -> list[Setting]:
    """Those that a command has flags for, some with defaults of its own."""
    table = {"model": MODEL} | DECODING | LOADING
    table |= {name: replace(table[name], default=default) for name, default in defaults.items()}
    return [setting for name, setting in table.items() if name not in ("tools", "images", *left_out)]


def _images(paths: list[str] | None) -> list["Image"]:
    """The images that `--image` names. They are decoded once here, so that a bad one shows before a model loads."""
    from mtp_runtime.vision.images import opened

    images = opened(paths)
    for image in images:
        image.decoded()
    return images


def _load(flags: dict[str, Any], images: Sequence["Image"] = ()) -> tuple["Model", "Options"]:
    """The model, and the options to generate with. What needs no model is checked first."""
    from ..engine.request import chosen_draft_model, chosen_drafter
    from ..model import instantiate, open_with
    from ..speculation.registry import ROLES, find, known_name

    options: Any = only(DECODING, flags) | {role: known_name(role, flags[role]) for role in ROLES if flags[role]}
    chosen_drafter(options)
    find("verifier", options["verifier"])
    loading: Any = only(LOADING, flags)
    checkpoint = open_with(flags["model"], loading)
    if images:
        _ = checkpoint.vision  # which raises if there is no tower
    model = instantiate(checkpoint, **loading)
    chosen_draft_model(model, options)  # the model keeps it
    return model, options


def _checkpoint_defaults(model: "Model", command_line: Context) -> Any:
    """The sampling settings that the checkpoint asks for, and that no flag overrides."""
    asked = model.checkpoint.sampling.items()
    return {name: SAMPLING[name].kind(value) for name, value in asked if not was_given(command_line, name)}


def _note_defaults(taken: dict[str, float]) -> None:
    if listed := " ".join(f"{SAMPLING[name].flag} {value:g}" for name, value in taken.items()):
        note(f"sampling defaults from the checkpoint: {listed}")


def _summary(result: "Result", flags: dict[str, Any]) -> str:
    speed = f" at {result.decode_tok_s:.1f} tok/s" if result.decode_tok_s else ""
    drafts = f", {result.accepted} of {result.drafted} accepted" if result.drafted else ""
    varies = result.policy != "fixed" or flags["min_confidence"] > 0
    most = f"{'up to ' * varies}{result.tree_nodes or result.block_size - 1}"
    most += " in a tree" * bool(result.tree_nodes)
    size = flags["block_size"] or result.block_size
    parts = [f"{len(result.token_ids)} tokens{speed}", f"block {size} (drafts: {most}{drafts})"]
    parts += ["lossy"] * result.lossy
    parts += [] if result.seed is None else [f"seed {result.seed}"]
    parts += [] if result.kv_type == "auto" else [f"KV {result.kv_type_used}"]
    if result.expert_hit_rate is not None and result.expert_bytes is not None:
        read = f"{result.expert_bytes / 1e6:,.0f} MB read, {result.expert_wait_s:.1f} s waiting"
        parts.append(f"experts: {result.expert_hit_rate:.0%} hits in {result.expert_slots} slots, {read}")
    return "; ".join([*parts, f"{result.dtype} on {result.backend} ({result.simd})"])


def _several(generations: list["Generation"], flags: dict[str, Any], json: bool) -> None:
    from ..engine.batches import run_together

    tok_s = run_together(generations)
    results = [generation.result() for generation in generations]
    if json:
        return print_json({"results": list(map(asdict, results)), "decode_tok_s": tok_s})
    for number, result in enumerate(results, 1):
        print(printable(" ".join(map(str, result.token_ids)) if result.text is None else result.text), flush=True)
        note(f"{number}: {_summary(result, flags)}")
    if tok_s:
        note(f"{len(results)} sequences at {tok_s:.1f} tok/s in all")


@with_flags(_settings())
def generate(
    prompt: Annotated[str | None, Option(help="Text for the chat template; - reads standard input.")] = None,
    prompt_ids: Annotated[str | None, Option(help="Token ids instead, such as 1,2,3; or a batch: 1,2;3,4.")] = None,
    image: Images = None,
    profile: Profile = False,
    json: Json = False,
    **flags: Any,
) -> None:
    """Stream the model's answer to one prompt, or decode several together."""
    from mtp_kernels.bandwidth import read_bandwidth

    from ..engine.generation import Generation
    from ..engine.profile import profile_rows, profile_table, require_counters

    if (prompt is None) == (prompt_ids is None):
        raise MtpError("give one prompt: either --prompt TEXT or --prompt-ids 1,2,3")
    given = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape") if prompt == "-" else prompt
    rows = [whole_numbers(row, "--prompt-ids") for row in (prompt_ids or "").rstrip("; \n").split(";")]
    if len(rows) > 1 and [] in rows:
        raise MtpError(f"row {rows.index([]) + 1} of --prompt-ids is empty; give it a token, or remove its ;")
    if flags["record_routing"] and not json:
        raise MtpError("--record-routing shows only in the JSON; add --json")
    if profile and len(rows) > 1:
        raise MtpError("--profile takes one prompt; give one row of --prompt-ids")
    model, options = _load(flags, images := _images(image))
    options["images"] = images
    if len(rows) > 1:
        return _several([Generation(model, row, **options) for row in rows], flags, json)
    generation = Generation(model, rows[0] if given is None else given, **options)
    if profile:
        require_counters(model.ops)
    with model.ops.running(), terminal.prefill_progress() as progress:
        for done in generation.prefill():
            progress(done, len(generation.request.prompt_ids))
    if json:
        result = generation.run()
    else:
        for piece in generation.pieces() if model.checkpoint.tokenizer else (f"{t} " for t in generation.tokens()):
            print(printable(piece), end="", flush=True)
        print(flush=True)
        note(_summary(result := generation.result(), flags))
    report = asdict(result)
    if profile:
        bandwidth = read_bandwidth(flags["threads"])
        report["bandwidth_gb_s"] = bandwidth / 1e9
        report["profile"] = profile_rows(generation.costs, len(result.token_ids) - 1, bandwidth)
    if json:
        print_json(report)
    elif profile:
        print_table(profile_table(report["profile"], bandwidth), right_from=1, file=sys.stderr)
    generation.warn_if_implausible()


@with_flags(_settings(*_NOT_IN_CHAT, max_tokens=4096))
def chat(
    command_line: Context,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    image: Images = None,
    color: Annotated[bool, Option("--color", "--colour", help="Show accepted drafts in green.")] = False,
    prefix_cache_mb: PrefixCache = _PREFIX_CACHE_MB,
    **flags: Any,
) -> None:
    """Chat in the terminal, with tok/s and acceptance after each reply.

    A sampling flag that is left out takes the checkpoint's default, if it names one.
    """
    from ..chat.session import Session

    model, options = _load(flags, images := _images(image))
    _note_defaults(taken := _checkpoint_defaults(model, command_line))
    Session(model, options | taken, system, color, prefix_cache_mb * 10**6, images).run()


@with_flags([replace(BATCH_SIZE, default=8, most=256), *_settings(*_NOT_IN_CHAT, max_tokens=8192, temperature=1.0)])
def serve(
    command_line: Context,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="MTP_API_KEY", help="Require this bearer token.")] = None,
    queue: Annotated[int, Option(min=0, max=10**5, help="Requests that may wait; any more get 429.")] = 64,
    context: Annotated[int | None, Option(min=2, help="Tokens in a request at most. Default: the model's.")] = None,
    prefix_cache_mb: PrefixCache = _PREFIX_CACHE_MB,
    max_body_mb: Annotated[int, Option(min=1, max=60, help="A larger body gets 413.")] = 8,
    record: Annotated[Path | None, Option(metavar="DIR", help="Save requests as a prompt set, with rounds.")] = None,
    image: Annotated[
        list[str] | None, Option(metavar="FILE", help="An image, to go before every chat's first question. Repeatable.")
    ] = None,
    **flags: Any,
) -> None:
    """Serve OpenAI's API: chat, completions and tool calls.

    --max-tokens and the sampling flags are defaults, for requests that give none. A sampling flag that is left out
    takes the checkpoint's default, if it names one.
    """
    if api_key is not None and not api_key.strip():
        raise MtpError("the API key is empty; give one, or leave out --api-key")
    try:
        from ..serving.server import Server, ServerSettings
    except ModuleNotFoundError as error:
        raise MtpError(f'the server needs {error.name}; run pip install ".[serve]" in the checkout') from None

    taken: Any = {}
    images = _images(image)

    def load() -> tuple["Model", "Options"]:
        model, options = _load(flags, images)
        taken.update(_checkpoint_defaults(model, command_line))
        return model, options | taken

    sizes = (flags["batch_size"], queue, context, prefix_cache_mb * 10**6, max_body_mb * 10**6)
    server = Server(ServerSettings(flags["model"], host, port, api_key, *sizes, record, images), load)
    note(f"serving {flags['model']} at {server.url}/v1; Ctrl-C stops")
    _note_defaults(taken)
    server.serve_until_stopped()
