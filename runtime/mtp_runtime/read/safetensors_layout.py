"""Hugging Face and MLX folders, and the heads that come inside or beside them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import Weight

from ..checkpoint import Checkpoint, HeadWeights, Wiring
from ..config import ModelConfig
from ..families import family_of
from ..files import read_json
from ..keys import Keys
from ..schema import Spec, Tensors, floats, head_experts, head_schema, idle_modules, trunk_schema
from ..tokenizer import folder_tokenizer
from .config_json import config_warnings, parse_config, text_keys
from .generation_config import sampling_defaults
from .head_fit import in_other_row_order, other_settings, refuse_other_model
from .safetensors_names import TensorFiles, bare_name, is_head, is_vision, same_values
from .safetensors_schema import take
from .safetensors_weights import weight_name

INDEX = "model.safetensors.index.json"
SIDECAR = "mtp.safetensors"
_SIDECARS = (SIDECAR, "mtp/weights.safetensors", "model-mtp.safetensors", "model-mtp-head.safetensors")
_TRUNK = ("layers.", "embed_tokens.", "lm_head.", "norm.")  # how the bare names of a trunk's tensors start


def _inside(name: Any, origin: Path) -> str:
    if not isinstance(name, str) or "\0" in name or name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise MtpError(f"{origin} names a file outside its folder ({name!r:.60}); repair it or download it again")
    return name


def sidecar_name(settings: Keys, present: Collection[str]) -> str | None:
    declared = settings.section("mlx_lm_extra_tensors").get("mtp_file")
    candidates = [_inside(declared, settings.origin)] if declared else []
    return next((name for name in (*candidates, *_SIDECARS) if name in present), None)


def shard_names(folder: Path, present: Collection[str], wanted: Callable[[str], bool]) -> list[str]:
    """The files that hold the wanted tensors. Without an index, that is every main shard."""
    plain = sorted(name for name in present if fnmatch(name, "model*.safetensors") and name not in _SIDECARS)
    if INDEX not in present:
        return plain
    places = Keys(read_json(folder / INDEX), folder / INDEX).section("weight_map")
    listed = {_inside(file, folder / INDEX) for file in places.values()}
    if plain and listed.isdisjoint(present):  # converters copy their source's index along with the rest
        return plain
    return sorted({file for name, file in places.items() if wanted(name)})


def head_file_names(folder: Path, settings: Keys, present: Collection[str]) -> list[str]:
    """The files that hold the head, of a folder that is wanted only for that."""
    if sidecar := sidecar_name(settings, present):
        return [sidecar]
    is_drafter = shard_names(folder, present, lambda name: bare_name(name) == "fc.weight")  # its names have no prefix
    return shard_names(folder, present, lambda name: bool(is_drafter) or is_head(name))


def listing(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for depth in ("*", "*/*") for path in folder.glob(depth)}


def _token_ids(*sources: Mapping[str, Any]) -> frozenset[int]:
    values = [source.get("eos_token_id") for source in sources]
    return frozenset(n for value in values for n in (value if isinstance(value, list) else [value]) if type(n) is int)


def _raw_trunk(source: TensorFiles) -> bool:
    """Whether the norms lack their 1. Converters that add it also move the conv's axes; nothing else tells."""
    convs = (array for name, array in source.arrays.items() if name.endswith("conv1d.weight"))
    return next((conv.shape[-1] != 1 for conv in convs), False)


def _head_tensors(source: TensorFiles, prefix: str, settings: Keys) -> Tensors:
    source, config = replace(source, of_head=True), source.config
    router = source.arrays.get(f"{prefix}layers.0.mlp.gate.weight")
    dense = source.arrays.get(f"{prefix}layers.0.mlp.gate_proj.weight") if config.moe and router is None else None
    experts = 0 if router is None else head_experts(config, router.shape)
    schema = head_schema(config, experts, len(dense) if dense is not None and dense.ndim == 2 else 0)
    own = [name for name in ("embed_tokens", "lm_head") if weight_name(source, prefix + name)]
    own += ["embed_tokens"] if text_keys(settings).values.get("mtp_use_dedicated_embeddings") else []
    tensors = take(source, schema | dict.fromkeys(own, Spec("matrix", (config.vocabulary, config.width))), prefix)
    source.refuse_unused(lambda name: not (prefix and name.startswith(_TRUNK)))
    return in_other_row_order(tensors, config, to_gguf=True)


def _wiring(settings: Keys) -> tuple[Wiring, tuple[str, ...]]:
    """The wiring that a config declares, and a warning if deeper drafts are to be fed in a way that ours are not."""
    contract = Keys(settings.section("mtplx_mtp_contract"), settings.origin)
    chained = contract.values.get("hidden_variant")
    first = "pre_norm" if chained == "pre_norm" else "post_norm"
    first = contract.choice("base_hidden_variant", first, *{"post_norm", "pre_norm"} - {first})
    order = contract.choice("concat_order", "embedding_hidden", "hidden_embedding")
    notice = (
        f"{settings.origin}: hidden_variant = {chained!r:.40} is not supported, so deeper drafts read the {first} "
        "state too; acceptance may be lower"
    )
    return Wiring(first == "pre_norm", order == "hidden_embedding"), () if chained in (None, first) else (notice,)


def _head(source: TensorFiles, config: ModelConfig, settings: Keys, embedded: bool) -> HeadWeights:
    prefix = "mtp." if source.has_head else ""
    if not any(name.startswith(f"{prefix}pre_fc_norm") or name == f"{prefix}fc.weight" for name in source.arrays):
        raise MtpError(f"{source.origin} holds no MTP head; give --head a drafter folder or a file with mtp.* tensors")
    tensors = _head_tensors(source, prefix, settings)
    ours = Keys(settings.section("mtp_bench"), settings.origin)
    if trained := "target" in ours.values:  # by `mtp train-head`
        ours.choice("format_version", 1)
    declared = None
    if settings.values.get("mtplx_mtp_norm_encoding") == "delta" or _raw_trunk(source):
        declared = "raw"
    elif ours.values.get("head_norms") == "shifted" and (
        "embed_tokens.weight" in source.arrays or trained or ours.values.get("head_file") == source.origin.name
    ):
        declared = "shifted"
    if not config.recipe.raw_norms:
        declared = "shifted"
    wiring, warnings = _wiring(settings)
    file, target = source.places[weight_name(source, f"{prefix}fc") or ""][0], ours.section("target")
    return HeadWeights(tensors, file, embedded, frozenset(), declared, wiring, target, warnings)


def _has_own_output(source: TensorFiles) -> bool:
    """Whether an `lm_head` is stored that is no copy of the embedding. A copy is counted as used."""
    output, embedding = (
        {n.removeprefix(p): a for n, a in source.arrays.items() if n.startswith(p)}
        for p in ("lm_head.", "embed_tokens.")
    )
    if output.keys() == embedding.keys() and all(same_values(output[name], embedding[name]) for name in output):
        source.used.update(f"lm_head.{name}" for name in output)
        return False
    return "weight" in output


def open_folder(folder: Path, with_head: bool) -> Checkpoint:
    """A folder's trunk and head. The head's norms are left as they are stored."""
    content = read_json(folder / "config.json")
    config, settings = (parse_config(content, folder / "config.json"), Keys(content, folder / "config.json"))
    if not config.cached_layers:
        raise MtpError(f"{settings.origin}: every layer shares KV, so none has any; restore the original configuration")
    present = listing(folder)
    files = shard_names(folder, present, lambda name: not is_vision(name))
    if not files:
        raise MtpError(f"{folder} has no model.safetensors; download the weights (PyTorch .bin files are not read)")
    source = TensorFiles.of(folder, [folder / name for name in files], config, settings)
    if "fc.weight" in source.arrays or (source.has_head and all(map(is_head, source.arrays))):
        raise MtpError(f"{folder} holds only an MTP head; pass it as --head, and its trunk as --model")
    if content.get("model_type") == family_of(config).drafter_type and "text_config" in content:
        config = replace(config, tied="lm_head.weight" not in source.arrays)  # these configs default to tied
    warnings = config_warnings(settings)
    if config.tied and _has_own_output(source):
        config = replace(config, tied=False)
        warnings.append(f"{folder}: lm_head differs from the embedding, so it is used in spite of tie_word_embeddings")
    if source.has_head and not config.recipe.holds_head:
        warnings.append(f"{folder}: its mtp.* tensors are not used, as {config.architecture} has no head of its own")
    if "adapter_config.json" in present:
        warnings.append(f"{folder}: the adapter in adapter_config.json is not applied; merge it into the weights")

    schema = trunk_schema(config)
    tensors, raw = take(source, schema), _raw_trunk(source)
    source.refuse_unused(lambda name: not name.startswith(("mtp.", *(f"{n}." for n in idle_modules(config)))))
    if config.recipe.raw_norms and not any(config.recurrent):  # no conv to go by
        raw = not source.places["norm.weight"][1].startswith("language_model.") and "mtp_bench" not in content
    if raw:
        tensors |= {name: Weight.of(floats(tensors, name) + 1) for name, spec in schema.items() if spec.kind == "norm"}

    head, stored = None, dict(source.arrays)
    if with_head and config.recipe.holds_head and source.has_head:
        head = _head(source, config, settings, embedded=True)
    elif with_head and not config.recipe.has_assistant and (sidecar := sidecar_name(settings, present)):
        beside = TensorFiles.of(folder / sidecar, [folder / sidecar], config, settings)
        head = _head(beside, config, settings, embedded=False)
        stored |= {name if beside.has_head else f"mtp.{name}": array for name, array in beside.arrays.items()}

    text = settings.section("text_config") or content
    generation = folder / "generation_config.json"
    asked = Keys(read_json(generation), generation) if generation.exists() else text_keys(settings)  # as transformers
    sampling, passed_over = sampling_defaults(asked)
    return Checkpoint(
        path=folder,
        format="mlx" if "quantization" in content or (config.recipe.raw_norms and not raw) else "huggingface",
        config=config,
        tensors=tensors,
        stored=stored,
        raw_norms=raw,
        declared_stops=_token_ids(content, text, asked.values),
        open_tokenizer=partial(folder_tokenizer, folder),
        declares_head=bool(text.get("mtp_num_hidden_layers")),
        synthetic=bool(settings.section("mtp_bench").get("synthetic")),
        head=head,
        warnings=warnings + passed_over,
        sampling=sampling,
    )


def open_head(path: Path, config: ModelConfig) -> HeadWeights:
    """The head in a sidecar file, a drafter folder, or a whole checkpoint that has a head."""
    folder = path if path.is_dir() else path.parent
    present = listing(folder)
    settings = Keys(read_json(folder / "config.json", optional=True), folder / "config.json")
    files = head_file_names(folder, settings, present)
    if not path.is_dir() and path.name not in files:  # a file that its neighbouring config does not describe
        settings = Keys({}, path)
    warnings: tuple[str, ...] = ()
    if "model_type" in settings.values:
        refuse_other_model(own := parse_config(settings.values, settings.origin), config, path)
        warnings = other_settings(own, config, path)
    source = TensorFiles.of(path, [folder / name for name in files] if path.is_dir() else [path], config, settings)
    head = _head(source, config, settings, embedded=False)
    return replace(head, warnings=head.warnings + warnings)
