"""A GGUF file's metadata as a config, and its tensors as a trunk and a head."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import Weight

from ..checkpoint import Checkpoint, HeadWeights
from ..config import ModelConfig
from ..families import family_in_gguf, family_of
from ..families.base import find_joined
from ..keys import Keys
from ..schema import Spec, Tensors, head_schema, missing_tensor, trunk_schema, wrong_shape
from .gguf_file import GgufFile, read_gguf, refuse_undecodable
from .gguf_names import SYNTHETIC_KEY, tensor_name
from .gguf_tokenizer import gguf_tokenizer
from .head_fit import refuse_other_model

# A joined tensor holds the rows of two: name -> (joined name, whether these rows come first).
_JOINED = {
    "attn_qkv": ("attn_qkv_gate", True),
    "attn_gate": ("attn_qkv_gate", False),
    "ssm_beta": ("ssm_beta_alpha", True),
    "ssm_alpha": ("ssm_beta_alpha", False),
    "ffn_gate_exps": ("ffn_gate_up_exps", True),
    "ffn_up_exps": ("ffn_gate_up_exps", False),
}


def _keys(file: GgufFile) -> Keys:
    """The metadata, with the architecture's name taken off its own keys."""
    prefix = f"{file.values.get('general.architecture')}."
    return Keys({key.removeprefix(prefix): value for key, value in file.values.items()}, file.path)


def _recurrent_layers(s: Keys, hybrid: bool) -> tuple[bool, ...]:
    blocks = s.size("block_count", most=1024)
    count = blocks - s.size("nextn_predict_layers", 0, least=0, most=blocks - 1)
    listed = s.values.get("attention.recurrent_layers")
    if listed is None or not hybrid:
        interval = s.size("full_attention_interval", 4) if hybrid else 1
        return tuple((layer + 1) % interval != 0 for layer in range(count))
    if not isinstance(listed, list) or len(listed) < count:
        raise s.refuse("attention.recurrent_layers", "a list with an entry for each block")
    return tuple(map(bool, listed[:count]))


def gguf_config(file: GgufFile) -> ModelConfig:
    s = _keys(file)
    family = family_in_gguf(str(file.values.get("general.architecture")), s)
    own = family.from_gguf(s)
    width, heads = s.width("embedding_length"), s.size("attention.head_count")
    head_size = s.size("attention.key_length", width // heads)
    rotated = s.size("rope.dimension_count", head_size)
    stretch = np.ones(rotated // 2)
    if s.choice("rope.scaling.type", "none", "linear") == "linear":
        stretch *= s.number("rope.scaling.factor")
    if "rope_freqs.weight" in file.weights:
        stretch *= _find(file, "rope_freqs.weight", Spec("vector", stretch.shape), of_head=False).data

    tokens, table = s.values.get("tokenizer.ggml.tokens"), file.weights.get("token_embd.weight")
    vocabulary = table.shape[0] if table else len(tokens) if isinstance(tokens, list) else None
    return ModelConfig(
        architecture=family.name,
        recipe=family.recipe,
        vocabulary=s.size("vocab_size", vocabulary, most=2**24),
        width=width,
        context=s.size("context_length", most=2**31 - 1),
        recurrent=_recurrent_layers(s, hybrid="gated_delta" in own),
        heads=heads,
        kv_heads=s.size("attention.head_count_kv", heads),
        head_size=head_size,
        eps=s.number("attention.layer_norm_rms_epsilon"),
        tied="output.weight" not in file.weights,
        rope_theta=s.number("rope.freq_base", 1e4),
        rotated=rotated,
        rope_stretch=tuple(stretch.tolist()) if (stretch != 1).any() else (),
        biased=tuple(name[0] for name in ("q", "k", "v", "output") if f"blk.0.attn_{name}.bias" in file.weights),
        gguf_order=True,
        **own,
    ).checked(file.path)


def _find(file: GgufFile, name: str, spec: Spec, of_head: bool, partner_rows: int = 0) -> Weight:
    module = name.split(".")[-2]
    joined, first = _JOINED.get(module, (module, True))
    wanted = spec.shape
    if name not in file.weights and name.replace(module, joined) in file.weights:
        name, wanted = name.replace(module, joined), (*wanted[:-2], wanted[-2] + partner_rows, wanted[-1])
    if name not in file.weights:
        raise missing_tensor(file.path, name)
    weight = file.weights[name]
    weight = weight[None] if (1, *weight.shape) == wanted else weight  # the shared expert's gate is a vector
    if weight.shape != wanted:
        raise wrong_shape(file.files[name], name, weight.shape, wanted, of_head)
    refuse_undecodable(file.files[name], name, weight)
    if spec.kind not in ("matrix", "experts"):
        return Weight.of(weight.decode())
    rows = slice(0, spec.shape[-2]) if first else slice(-spec.shape[-2], None)
    return weight[rows] if spec.kind == "matrix" else weight[:, rows]


def _take(file: GgufFile, config: ModelConfig, schema: dict[str, Spec], of_head: bool) -> Tensors:
    tensors: Tensors = {}
    gdn = config.gated_delta
    partners = {"in_proj_qkv": gdn.value_width, "in_proj_z": gdn.channels} if gdn else {}
    groups = family_of(config).joined(config)
    for name, spec in schema.items():
        if (joined := find_joined(groups, name)) and tensor_name(config, name, of_head) not in file.weights:
            whole = Spec("matrix", (joined[1].height, spec.shape[-1]))
            tensors[name] = _find(file, tensor_name(config, joined[0], of_head), whole, of_head)[joined[2]]
            continue
        partner_rows = partners.get(name.rpartition(".")[2], spec.shape[-2:][0])
        weight = _find(file, tensor_name(config, name, of_head), spec, of_head, partner_rows)
        with np.errstate(all="ignore"):
            tensors[name] = Weight.of(np.log(-weight.data)) if name.endswith("A_log") else weight
    return tensors


def _head(file: GgufFile, config: ModelConfig, embedded: bool) -> HeadWeights | None:
    if not any(name.startswith(f"blk.{len(config.recurrent)}.") for name in file.weights):
        return None
    own = (name for name in ("embed_tokens", "lm_head") if tensor_name(config, name, True) in file.weights)
    schema = head_schema(config) | dict.fromkeys(own, Spec("matrix", (config.vocabulary, config.width)))
    return HeadWeights(_take(file, config, schema, of_head=True), file.path, embedded, declared_norms="shifted")


def open_gguf(path: Path, with_head: bool) -> Checkpoint:
    file = read_gguf(path)
    config = gguf_config(file)
    if any(".nextn." in name for name in file.weights) and not any(name.startswith("blk.0.") for name in file.weights):
        raise MtpError(f"{path} holds only an MTP head; pass it as --head, and its trunk as --model")
    stops = (file.values.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom"))
    return Checkpoint(
        path=file.path,
        format="gguf",
        config=config,
        tensors=_take(file, config, trunk_schema(config), of_head=False),
        stored={name: weight.data for name, weight in file.weights.items()},
        raw_norms=False,
        declared_stops=frozenset(token for token in stops if type(token) is int),
        open_tokenizer=partial(gguf_tokenizer, file.values, file.path),
        declares_head=bool(_keys(file).values.get("nextn_predict_layers")),
        synthetic=bool(file.values.get(SYNTHETIC_KEY)),
        head=_head(file, config, embedded=True) if with_head else None,
    )


def open_gguf_head(path: Path, trunk: ModelConfig) -> HeadWeights:
    file = read_gguf(path)
    config = gguf_config(file)
    refuse_other_model(config, trunk, path)
    head = _head(file, replace(config, biased=trunk.biased), embedded=False)
    if head is None:
        raise MtpError(f"{path} holds no MTP head; give --head a GGUF file with nextn tensors, such as mtp-*.gguf")
    return head
