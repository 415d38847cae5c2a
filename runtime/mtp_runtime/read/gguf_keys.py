"""The rest of a GGUF file's keys: its stop tokens and sampling defaults, and those that no config field holds."""

import math
import re
from collections.abc import Collection
from typing import Any

import gguf

from mtp_kernels.errors import MtpError

from ..config import ModelConfig
from ..families import family_of
from ..keys import Keys
from .generation_config import sampling_defaults
from .gguf_config import SHARED_KEYS, model_keys
from .gguf_file import GgufFile
from .gguf_names import SAMPLING_NAMES, SAMPLING_PREFIX, STOPS_KEY, shortest
from .gguf_tokenizer import is_known_tokenizer_key

_OFF = """expert_count expert_used_count leading_dense_block_count use_parallel_residual attn_logit_softcapping
router_logit_softcapping final_logit_softcapping swiglu_clamp attention.max_alibi_bias attention.clamp_kqv
attention.sliding_window attention.scale rope.scaling.alpha rope.scaling.yarn_log_multiplier ssm.dt_b_c_rms"""
_ONE_OR_UNSET = """embedding_scale residual_scale logit_scale expert_weights_scale expert_gating_func
expert_shared_count expert_group_count expert_group_used_count"""
# An architecture's keys that would change the maths of a family that does not read them, but not at these values.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["attention.causal", "expert_weights_norm", "norm_top_k_prob"], (True,)),
    **dict.fromkeys(_OFF.split(), (0,)),
    **dict.fromkeys(_ONE_OR_UNSET.split(), (1, 0)),
    "rope.scaling.yarn_ext_factor": (1, -1),
    "hidden_activation": ("silu", "swish"),
    "tensor_data_layout": ("Meta AI original pth", "reference"),
}
# For images, for embedding and ranking, or the size of something that the file's tensors would have to hold.
_IRRELEVANT = re.compile(
    r"(vision|audio|classifier)\..*|\w+_token_id|pooling_type|embedding_length_out|(expert_(shared_)?)?feed_forward_length"
    r"|full_attention_interval|attention\.layer_norm_epsilon|mrope_sections|rope\.(mrope_\w+|dimension_sections)"
    r"|rope\.(section_order|scaling\.finetuned)"
)
_OF_THE_MATHS = ("attention.", "rope.", "ssm.", "expert", "swiglu", "final_logit")
_DEFINED = {key.removeprefix("{arch}.") for key in vars(gguf.Keys.LLM).values() if isinstance(key, str)}
_TRANSFORMS = ("prism.", "adapter.")  # of the weights, described outside the architecture's keys
# llama.cpp's other samplers do nothing unless these are set.
_SAMPLER_SWITCHES, _SAMPLER_DETAILS = ("mirostat", "xtc_probability"), ("mirostat_tau", "mirostat_eta", "xtc_threshold")


def _changes_nothing(key: str, value: Any, config: ModelConfig) -> bool:
    if key == "attention.scale":
        return isinstance(value, float) and math.isclose(value, config.head_size**-0.5, rel_tol=1e-6)
    if key == "attention.sliding_window":
        return isinstance(value, int) and value >= config.context
    return bool(_IRRELEVANT.fullmatch(key))


def _listed(keys: Collection[str]) -> str:
    return ", ".join(repr(key)[1:-1][:60] for key in list(keys)[:8])


def check_other_keys(file: GgufFile, config: ModelConfig) -> list[str]:
    """Refuses a key that changes results and is not applied. Returns a warning of those that no engine defines."""
    keys, prefix = model_keys(file), f"{file.values['general.architecture']}."
    own = family_of(config).to_gguf(config)
    sections = keys.values.get("rope.dimension_sections")
    if isinstance(sections, list) and any(sections[3:]):  # text has no position on a fourth axis
        raise keys.refuse("rope.dimension_sections", "three sections, as nothing else is supported")
    unknown = [name for name in file.values if name.startswith("tokenizer.ggml.") and not is_known_tokenizer_key(name)]
    for name, value in file.values.items():
        key = name.removeprefix(prefix)
        is_read = key in own or SHARED_KEYS.fullmatch(key)
        if (key == name and not key.startswith(_TRANSFORMS)) or is_read or _changes_nothing(key, value, config):
            continue
        if key in _NEUTRAL:
            keys.choice(key, *_NEUTRAL[key])
        elif key in _DEFINED or key.startswith(_OF_THE_MATHS + _TRANSFORMS):
            raise MtpError(
                f"{file.path}: {_listed([name])} is unsupported, and leaving it out could change the results; "
                "use a file without it"
            )
        else:
            unknown.append(name)
    notice = f"{file.path}: mtp-bench does not know {_listed(unknown)}; an engine that does may give other results"
    return [notice] if unknown else []


def declared_stops(file: GgufFile) -> frozenset[int]:
    named = [file.values.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    listed = file.values.get(STOPS_KEY)
    return frozenset(token for token in named + (listed if isinstance(listed, list) else []) if type(token) is int)


def gguf_sampling(file: GgufFile) -> tuple[dict[str, float], list[str]]:
    """The sampling defaults that the file asks for, and a warning of any that are not applied."""
    ours = {theirs: name for name, theirs in SAMPLING_NAMES.items()}
    asked = {
        key.removeprefix(SAMPLING_PREFIX): shortest(value)
        for key, value in file.values.items()
        if key.startswith(SAMPLING_PREFIX)
    }
    sampling, _ = sampling_defaults(Keys({ours.get(key, key): value for key, value in asked.items()}, file.path))
    idle = {*_SAMPLER_DETAILS, *(key for key in _SAMPLER_SWITCHES if not asked.get(key))}
    if sampling.get("repetition_penalty", 1) == 1 or asked.get("penalty_last_n") == -1:  # ours reaches all the way back
        idle.add("penalty_last_n")
    left = [SAMPLING_PREFIX + key for key in asked if ours.get(key, key) not in sampling and key not in idle]
    left += [key for key in ("tokenizer.ggml.suppress_tokens",) if file.values.get(key)]
    notice = f"{file.path} sets {_listed(left)}, which mtp-bench does not apply; its text may differ from llama.cpp's"
    return sampling, [notice] if left else []
