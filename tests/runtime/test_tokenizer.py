import json
import random

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import tiny
from mtp.model import DEMO
from mtp_kernels.errors import MtpError, MtpWarning
from mtp_runtime.read.opening import open_checkpoint
from mtp_runtime.tokenizer import TOOL_TEMPLATE_FILE, PromptTooLong, folder_tokenizer

OURS, THEIRS = folder_tokenizer(DEMO), AutoTokenizer.from_pretrained(DEMO)


@given(st.text(st.characters(codec="utf-8")))
def test_ids_equal_transformers(text):
    assert OURS.encode(text) == THEIRS(text)["input_ids"]


@pytest.mark.parametrize("thinking", [True, False])
def test_the_chat_template_equals_transformers(thinking):
    messages = [{"role": "user", "content": "Hello"}]
    expected = THEIRS.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=thinking)
    assert OURS.chat(messages, thinking) == expected["input_ids"] != OURS.chat(messages, not thinking)


@given(st.lists(st.integers(0, 255) | st.integers(0, 2100), max_size=30))
def test_streamed_pieces_add_up_for_any_ids(ids):
    assert "".join(OURS.pieces(ids)) == OURS.decode(ids)


def test_a_character_split_over_tokens_comes_out_whole():
    assert list(OURS.pieces(OURS.encode("日本😀"))) == ["日", "本", "😀"]


def folder_with(tmp_path, config, files):
    """The demo's tokenizer, with those settings changed (`...` removes one) and those files added to."""
    given = {name: json.loads((DEMO / name).read_text()) for name in ("tokenizer.json", "tokenizer_config.json")}
    given["tokenizer_config.json"] |= {"chat_template": NAMES} | config
    for name in given.keys() | files.keys():
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        if isinstance(content := files.get(name, {}), dict):
            content = json.dumps({k: v for k, v in (given.get(name, {}) | content).items() if v is not ...})
        path.write_text(content)
    return tmp_path


def listing(*changed):
    """An `added_tokens_decoder`: the demo's, with those tokens changed or added."""
    tokens = {token.pop("id"): token for token in json.loads((DEMO / "tokenizer.json").read_text())["added_tokens"]}
    return {"added_tokens_decoder": tokens | dict(changed)}


NAMES = "{{ [bos_token, eos_token, unk_token, pad_token, image_token, messages[0].content] | join('/') }}"
NEXT, END = OURS.backend.get_vocab_size(), OURS.backend.token_to_id("<|im_end|>")
PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast"}
TWO = {"default": "plain", "tool_use": "with {{ tools }}"}
CUT = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
PAD = {"strategy": {"Fixed": 99}, "direction": "Left", "pad_id": 0, "pad_type_id": 0, "pad_token": "!"}
SETTINGS = {
    "truncation and padding": ({"model_max_length": 4}, {"tokenizer.json": {"truncation": CUT, "padding": PAD}}),
    "the same, built by transformers": ({"add_prefix_space": True}, {"tokenizer.json": {"truncation": CUT}}),
    "split special tokens": ({"split_special_tokens": True}, {}),
    "cleaning, which spares BPE": ({"clean_up_tokenization_spaces": True}, {}),
    "the class's tokens": ({"eos_token": ..., "pad_token": ..., "unk_token": ...}, {}),
    "named tokens": ({"unk_token": "<new>", "image_token": "<img>"}, {}),
    "a token with flags": ({"bos_token": {"__type": "AddedToken", "content": "<new>", "lstrip": True}}, {}),
    "additional tokens": ({"additional_special_tokens": ["<new>", "ing"]}, {}),
    "extra tokens": (PLAIN | {"extra_special_tokens": ["<new>"]}, {}),
    "extra tokens by name": ({"extra_special_tokens": {"image_token": "<img>"}}, {}),
    "a listed token": (listing((NEXT, {"content": "<new>", "special": False})), {}),
    "listed flags": (PLAIN | listing((END, {"content": "<|im_end|>", "rstrip": True, "special": True})), {}),
    "added_tokens.json": ({}, {"added_tokens.json": {"<new>": NEXT}}),
    "the map comes first": ({}, {"special_tokens_map.json": {"eos_token": {"content": "<|im_start|>"}}}),
    "the map comes last": (listing(), {"special_tokens_map.json": {"eos_token": "<|im_start|>"}}),
    "listed templates": ({"chat_template": [{"name": k, "template": v} for k, v in TWO.items()]}, {}),
    "mapped templates": ({"chat_template": TWO}, {}),
    "template files": ({}, {"chat_template.jinja": TWO["default"], TOOL_TEMPLATE_FILE: TWO["tool_use"]}),
}
TEXT = "Hello , <new> singing <img> <|im_end|>  it 's"


def assert_as_transformers(folder):
    ours, theirs = folder_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    ids, messages = theirs(TEXT)["input_ids"], [{"role": "user", "content": TEXT}]
    assert ours.encode(TEXT) == ids and ours.decode(ids) == theirs.decode(ids)
    for variables in [{}, {"tools": [{"name": "f"}]}] if isinstance(theirs.chat_template, dict) else [{}]:
        wanted = theirs.apply_chat_template(messages, add_generation_prompt=True, **variables)["input_ids"]
        assert ours.chat(messages, None, variables) == wanted


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_has_the_effect_that_it_has_in_transformers(tmp_path, name):
    assert_as_transformers(folder_with(tmp_path, *SETTINGS[name]))


@pytest.mark.parametrize("legacy", [True, False])
def test_llamas_spaces_follow_its_settings(tmp_path, legacy):
    tokens = ["<unk>", "<s>", "</s>", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({t: n for n, t in enumerate(tokens)}, [], byte_fallback=True))
    backend.normalizer = tokenizers.normalizers.Prepend("▁")
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "bos_token": "<s>"}
    assert_as_transformers(folder_with(tmp_path, config, {"tokenizer.json": backend.to_str()}))


def test_dropout_is_off(tmp_path):
    model = json.loads((DEMO / "tokenizer.json").read_text())["model"] | {"dropout": 0.9}
    assert_as_transformers(folder_with(tmp_path, {}, {"tokenizer.json": {"model": model}}))


@pytest.mark.parametrize("key", ["sanitize_control_tokens", "clean_up_tokenization_spaces"])
def test_a_setting_that_we_lack_is_refused_by_name(tmp_path, key):
    config = {key: True, "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True}
    with pytest.raises(MtpError, match=key):
        folder_tokenizer(folder_with(tmp_path, config, {}))


def test_files_that_disagree_draw_a_warning(tmp_path):
    with pytest.warns(MtpWarning, match="add_bos_token"):
        assert_as_transformers(folder_with(tmp_path, {"add_bos_token": True, "bos_token": "<|im_start|>"}, {}))
    with pytest.warns(MtpWarning, match=f"'<new>' its id {NEXT + 5}"):
        assert_as_transformers(folder_with(tmp_path, listing((NEXT + 5, {"content": "<new>"})), {}))


@pytest.mark.parametrize(
    "units",
    [
        ["hello ", "wor", "ld, "],
        [" "],
        ["<|im_start|>"],
        ["e\u0301", "日本", "😀"],
        ["1", "\n", "  ", "the", "<think>"],
    ],
)
def test_a_long_text_is_refused_exactly_when_it_has_too_many_tokens(units, monkeypatch):
    monkeypatch.setattr("mtp_runtime.tokenizer._PIECE", 701)
    text = "".join(random.Random(0).choices(units, k=4000))
    ids = THEIRS(text)["input_ids"]
    assert OURS.encode(text, most=len(ids)) == ids
    with pytest.raises(PromptTooLong, match=f"has {len(ids)} tokens"):
        OURS.encode(text, most=len(ids) - 1)
    with pytest.raises(PromptTooLong, match=f"has over {len(ids) // 2} tokens"):
        OURS.encode(text, most=len(ids) // 2)


@pytest.mark.parametrize("route", [("a.gguf", "b"), ("a", "b.gguf")])
def test_conversions_keep_a_template_for_tools(command, tiny_model, tmp_path, route):
    source = tiny.rewritten(tiny_model("qwen3"), tmp_path / "source")
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tool_use.jinja").write_text("{{ tools | length }} tools")
    for target in route:
        assert command("mtp", "convert", source, target, "--bits", 8).status == 0
        tokenizer = open_checkpoint(source := tmp_path / target).tokenizer
        assert tokenizer.tool_template == "{{ tools | length }} tools" and "im_start" in tokenizer.template
