"""The fields that this server does not act on: OpenAI's, and those of vLLM, SGLang, llama.cpp and others."""

from typing import Any

# They cannot change the answer.
HARMLESS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_salt"),
    *("request_id", "priority", "id_slot", "keep_alive", "guided_decoding_backend", "timings_per_token"),
    # These only tune a sampler that is refused unless it is off.
    *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "dry_base", "dry_allowed_length"),
    *("dry_penalty_last_n", "dry_sequence_breakers", "repeat_last_n"),
}

_OFF = """use_beam_search early_stopping include_stop_str_in_output no_stop_trim continue_final_message echo
    return_tokens_as_token_ids return_token_ids return_hidden_states return_tokens return_progress post_sampling_probs
    penalize_nl mirostat mirostat_mode dynatemp_range xtc_probability dry_multiplier top_a n_probs n_keep min_keep
    n_indent t_max_predict_ms no_repeat_ngram_size epsilon_cutoff eta_cutoff smoothing_factor"""
_ONE = "best_of length_penalty num_beams typical_p typ_p tfs tfs_z repeat_penalty"
_ON = "add_generation_prompt include_reasoning separate_reasoning stream_reasoning"
_EMPTY = """suffix stop_token_ids bad_words logits_processors documents grammar lora transforms mm_processor_kwargs
    vllm_xargs structured_outputs guided_regex guided_grammar guided_choice extra_body options"""

# The values at which each of the others asks for nothing. 0 equals False here, and 1 True.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_OFF.split(), (False,)),
    **dict.fromkeys([*_ONE.split(), *_ON.split()], (1,)),
    # vLLM's default, and what this server does: a stop token is never shown, and any other special token is.
    **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens"), (True, False)),
    **dict.fromkeys(_EMPTY.split(), ("", [], {})),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "functions": ([],),
    "reasoning_format": ("auto", "deepseek"),
    "top_logprobs": (0,),
    "n_predict": (-1,),
    "top_n_sigma": (-1, 0),
}
