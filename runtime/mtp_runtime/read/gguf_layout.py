"""A GGUF file as a trunk and a head."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from mtp_kernels.errors import MtpError

from ..checkpoint import Checkpoint, HeadWeights
from ..config import ModelConfig
from ..schema import Spec, head_experts, head_schema, trunk_schema
from .gguf_config import gguf_config, model_keys
from .gguf_file import GgufFile, read_gguf
from .gguf_keys import check_other_keys, declared_stops, gguf_sampling
from .gguf_names import SYNTHETIC_KEY
from .gguf_tensors import OTHER_TOWERS, GgufTensors
from .gguf_tokenizer import gguf_tokenizer
from .head_fit import other_settings, refuse_other_model


def _head_prefixes(file: GgufFile, config: ModelConfig) -> tuple[str, ...]:
    """How the names of the heads' tensors start: a block for each head, then Ollama's own prefix."""
    declared = model_keys(file).values.get("nextn_predict_layers") or any(".nextn." in name for name in file.weights)
    return (*(f"blk.{len(config.recurrent) + number}." for number in range(declared)), "mtp.")


def _head(file: GgufFile, config: ModelConfig, embedded: bool) -> HeadWeights | None:
    present = [start for start in _head_prefixes(file, config) if any(n.startswith(start) for n in file.weights)]
    if not present:
        return None
    source, table = GgufTensors(file), Spec("matrix", (config.vocabulary, config.width))
    router = source.stored_name(config, "layers.0.mlp.gate", True)
    schema = head_schema(config, head_experts(config, file.weights[router].shape) if router else 0)
    schema |= {name: table for name in ("embed_tokens", "lm_head") if source.stored_name(config, name, True)}
    tensors = source.take(config, schema, of_head=True)
    source.refuse_unused(lambda name: name.startswith(present[0]))
    notice = f"{file.path} holds several MTP heads, and only the first drafts; acceptance may be lower"
    # Ollama's converter adds 1 to only some of the norms under its own prefix.
    declared = None if present[0] == "mtp." else "shifted"
    return HeadWeights(tensors, file.path, embedded, declared_norms=declared, warnings=(notice,) * (len(present) > 1))


def open_gguf(path: Path, with_head: bool) -> Checkpoint:
    file = read_gguf(path)
    config = gguf_config(file)
    if any(".nextn." in name for name in file.weights) and not any(name.startswith("blk.0.") for name in file.weights):
        raise MtpError(f"{path} holds only an MTP head; pass it as --head, and its trunk as --model")
    if not config.cached_layers:
        raise MtpError(
            f"{path} holds only an assistant; pass it as --head, and the model that it drafts for as --model"
        )
    sampling, passed_over = gguf_sampling(file)
    warnings = check_other_keys(file, config) + passed_over
    source, heads = GgufTensors(file), _head_prefixes(file, config)
    tensors = source.take(config, trunk_schema(config), of_head=False)
    source.refuse_unused(lambda name: not name.startswith(heads))
    try:
        head = _head(file, config, embedded=True) if with_head else None
    except MtpError as error:
        if any(name.startswith(heads[:-1]) for name in file.weights):
            raise
        head = None  # Ollama itself ran without these, so nothing made sure that they are whole
        warnings.append(f"its mtp.* tensors are not used ({str(error).partition(';')[0]}); give a head with --head")
    return Checkpoint(
        path=file.path,
        format="gguf",
        config=config,
        tensors=tensors,
        stored={name: weight.data for name, weight in file.weights.items() if not name.startswith(OTHER_TOWERS)},
        raw_norms=False,
        declared_stops=declared_stops(file),
        open_tokenizer=partial(gguf_tokenizer, file.values, file.path),
        declares_head=len(heads) > 1,
        synthetic=bool(file.values.get(SYNTHETIC_KEY)),
        head=head,
        warnings=warnings,
        sampling=sampling,
    )


def open_gguf_head(path: Path, trunk: ModelConfig) -> HeadWeights:
    file = read_gguf(path)
    config = gguf_config(file)
    refuse_other_model(config, trunk, path)
    warnings = (*check_other_keys(file, config), *other_settings(config, trunk, path))
    head = _head(file, replace(config, biased=trunk.biased), embedded=False)
    if head is None:
        raise MtpError(f"{path} holds no MTP head; give --head a GGUF file with nextn tensors, such as mtp-*.gguf")
    return replace(head, warnings=head.warnings + warnings)
