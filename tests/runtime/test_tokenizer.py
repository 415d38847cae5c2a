import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from mtp.model import DEMO
from mtp_runtime.tokenizer import folder_tokenizer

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
