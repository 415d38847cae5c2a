"""The sampling defaults that a Hugging Face or MLX folder asks for."""

from ..keys import Keys

# Those that we apply, with the least and the greatest value that we can.
_APPLIED = {
    "temperature": (0, 100),
    "top_k": (-1, 2**31),  # vLLM writes -1 for none
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-100, 100),
    "frequency_penalty": (-100, 100),
}
# The others that change transformers' choice of a token. Each does nothing at 1, or at 0 or empty, or only if absent.
_OFF_AT_ONE = "num_beams num_beam_groups typical_p encoder_repetition_penalty guidance_scale"
_OFF_AT_ZERO = """top_h epsilon_cutoff eta_cutoff penalty_alpha dola_layers no_repeat_ngram_size min_length
    encoder_no_repeat_ngram_size min_new_tokens exponential_decay_length_penalty bad_words_ids force_words_ids
    constraints sequence_bias suppress_tokens begin_suppress_tokens stop_strings token_healing watermarking_config"""
_FORCED = ("forced_bos_token_id", "forced_eos_token_id")


def sampling_defaults(keys: Keys) -> tuple[dict[str, float], list[str]]:
    """The settings that a generation config names, and a warning of any that are not applied."""
    values, sampling = keys.values, dict[str, float]()
    passed_over = [key for key in _OFF_AT_ONE.split() if values.get(key, 1) != 1]
    passed_over += [key for key in _OFF_AT_ZERO.split() if values.get(key)] + [key for key in _FORCED if key in values]
    passed_over += [] if isinstance(values.get("do_sample", True), bool) else ["do_sample"]
    if values.get("do_sample") is True:
        sampling["temperature"] = 1.0
    for key, (least, most) in _APPLIED.items():
        value = values.get(key, "")
        if type(value) in (int, float) and least <= value <= most and (key != "top_k" or value % 1 == 0):
            sampling[key] = max(0, int(value)) if key == "top_k" else float(value)
        elif key in values:
            passed_over.append(key)
    if values.get("do_sample") is False:
        sampling["temperature"] = 0.0
    named = ", ".join(f"{key} = {values[key]!r:.40}" for key in passed_over)
    notice = f"{keys.origin} asks for {named}, which mtp-bench does not apply; its text may differ from transformers'"
    return sampling, [notice] if passed_over else []
