"""Which engines take part, and the order in which they are timed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mtp import MtpError
from mtp.engine.prompts import prompt_ids
from mtp.engine.request import checked_block_size
from mtp.model import resolve
from mtp.prompt_files import read_prompts
from mtp.settings import SAMPLING
from mtp_kernels.backends import choose_backend, default_threads, make_ops, parse_device
from mtp_kernels.bandwidth import native_ops, read_bandwidth
from mtp_runtime.checkpoint import Checkpoint
from mtp_runtime.read.opening import locate, open_checkpoint

from ...planning.prompt_sets import BUNDLED
from .engines import OURS, Engine, Measurement, PythonEngine, Task
from .llama_cpp import IkLlamaCpp, LlamaCpp
from .processes import PeerFailed


@dataclass
class Plan:
    name: str
    checkpoint: Checkpoint
    task: Task
    drafts: list[int]  # the counts to try
    engines: list[Engine]
    skipped: dict[str, str] = field(default_factory=dict)  # with the reason


@dataclass
class Rounds:
    measurements: dict[str, list[Measurement]]  # by engine, one for each round
    best_drafts: dict[str, int]
    bandwidths: list[float]


def _add(made: Plan, kind: type[LlamaCpp], folder: Path | None) -> None:
    from mtp_kernels.backends.cpu import simd_targets

    if made.checkpoint.format != "gguf":
        made.skipped[kind.name] = f"it reads only GGUF; make one with `mtp convert {made.name} model.gguf --bits 4`"
    elif (folder := folder or kind.on_path()) is None:
        made.skipped[kind.name] = f"build it, and pass {kind.flag} DIR"
    else:
        peer = kind.within(folder, drafts=bool(made.drafts))
        try:
            missing = peer.missing_features(made.task, simd_targets())
        except PeerFailed as error:
            made.skipped[peer.name] = str(error)
            return
        if missing:
            raise MtpError(
                f"the {peer.name} in {peer.folder} was built without this machine's {', '.join(missing)}, so a ratio "
                "against it would mislead; build it with -DGGML_NATIVE=ON"
            )
        made.engines.append(peer)


def plan(
    llama_cpp: Path | None,
    ik_llama_cpp: Path | None,
    block_sizes: Sequence[int],
    max_tokens: int,
    prefill_tokens: int,
    model: str,
    head: str | None,
    backend: str | None,
    threads: int | None,
    device: str | None = None,
    **sampling: Any,
) -> Plan:
    device = device and parse_device(device)
    backend = choose_backend(backend, device)
    if device == "gpu":
        make_ops(backend, "float32", device=device)  # it refuses a missing one before any work
    sampling = {name: value for name, value in sampling.items() if value != SAMPLING[name].default}
    native_ops(threads)  # there is nothing to compare on the slow path
    head_path = head and str(locate(resolve(head), "head"))
    checkpoint = open_checkpoint(resolve(model), head_path)
    if max(prefill_tokens, max_tokens + 256) > checkpoint.config.context:
        raise MtpError(f"the model's context is {checkpoint.config.context}; lower --prefill-tokens or --max-tokens")
    if checkpoint.format == "gguf" and checkpoint.head and not checkpoint.head.embedded:
        head_path = str(checkpoint.head.file)
    drafts = sorted({checked_block_size(checkpoint, size) - 1 for size in block_sizes} - {0}) if checkpoint.head else []
    task = Task(
        str(checkpoint.path),
        head_path,
        backend,
        threads or default_threads(),
        max_tokens,
        prefill_tokens,
        device=device,
        sampling=sampling,
    )
    made = Plan(model, checkpoint, task, drafts, [PythonEngine(OURS, drafts=True)])
    _add(made, LlamaCpp, llama_cpp)
    _add(made, IkLlamaCpp, ik_llama_cpp)
    for name, has_mtp in (("mlx-lm", False), ("mlx-vlm", True)):
        if checkpoint.format == "gguf":
            made.skipped[name] = "it does not read GGUF"
        elif find_spec(name.replace("-", "_")) is None:
            made.skipped[name] = f"it is not installed; pip install {name}"
        else:
            made.engines.append(PythonEngine(name, has_mtp))
    return made


def _with_prompt(made: Plan, number: int) -> Task:
    """The shortest bundled prompts, as some peers are very slow to read one."""
    prompts = sorted((prompt.text for prompt in read_prompts(BUNDLED)), key=len)
    tokenizer = made.checkpoint.tokenizer
    ids = prompt_ids(made.checkpoint, prompts[number % len(prompts)], raw=not (tokenizer and tokenizer.template))
    assert tokenizer
    return replace(made.task, prompt=tokenizer.decode(ids), prompt_ids=ids)


def _best_drafts(made: Plan, engine: Engine) -> int:
    """Its best flags and draft count, or 0. They are found apart, so that the luck which picks them is not reported."""
    engine.tune(made.task)
    if not (engine.drafts and made.drafts):
        return 0
    if len(made.drafts) == 1:
        return made.drafts[0]
    decode = engine.measure(replace(_with_prompt(made, 0), drafts=made.drafts, prefill_tokens=0))["decode"]
    return int(max(decode, key=lambda drafts: decode[drafts]["tok_s"]))


def _warm_file_cache(checkpoint: Checkpoint) -> None:
    """An engine that copies the weights can push the file out of the cache, at the next one's cost."""
    checkpoint.map_pages()
    checkpoint.touch_pages()
    checkpoint.release_pages()


def run(made: Plan, repeats: int, say: Callable[[str], None]) -> Rounds:
    """Each round times every engine on one prompt. The order reverses from round to round."""
    rounds = Rounds({engine.name: [] for engine in made.engines}, {}, [])
    for number in range(1, repeats + 1):
        for engine in made.engines[:: 1 if number % 2 else -1]:
            if engine.name not in rounds.measurements:
                continue
            say(f"round {number} of {repeats}: {engine.name}")
            _warm_file_cache(made.checkpoint)
            try:
                if engine.name not in rounds.best_drafts:
                    rounds.best_drafts[engine.name] = _best_drafts(made, engine)
                task = replace(_with_prompt(made, number), drafts=sorted({0, rounds.best_drafts[engine.name]}))
                if engine.name == OURS:
                    rounds.bandwidths.append(read_bandwidth(task.threads))
                rounds.measurements[engine.name].append(engine.measure(task))
            except PeerFailed as error:
                if engine.name == OURS:
                    raise MtpError(f"the measurement failed ({error}); try `mtp generate` on this model") from error
                advice = f"; `mtp convert {made.name} DST --bits 4` makes a copy that it may read"
                made.skipped[engine.name] = f"it failed ({error})" + advice * (made.checkpoint.format == "huggingface")
                del rounds.measurements[engine.name]
    return rounds
