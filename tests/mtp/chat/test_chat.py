"""The chat dialect: prompts, their borders, and the terminal chat."""

import io
import re

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from environment import SHARED, needs_shared
from mtp.chat.calls import Call
from mtp.chat.parser import Text
from mtp.chat.prompting import chat_prompt
from mtp.model import DEMO
from mtp_runtime.tokenizer import Detokenizer, Tokenizer, folder_tokenizer
from replies import SCHEMAS, parsed


@pytest.fixture(scope="module")
def tokenizer():
    return folder_tokenizer(DEMO)


@given(st.lists(st.text("a 語😀é\n", min_size=1, max_size=3) | st.integers(0, 300), max_size=10))
@settings(max_examples=300)
def test_the_detokenizer_adds_up_to_the_whole_text(tokenizer, items):
    """A lone id may be part of a character, which then never ends."""
    ids = [token for item in items for token in (tokenizer.encode(item, False) if isinstance(item, str) else [item])]
    text = Detokenizer(tokenizer)
    assert "".join(map(text.add, ids)) + text.rest() == tokenizer.decode(ids)
    assert b"".join(map(tokenizer.token_bytes, ids)).decode(errors="replace") == tokenizer.decode(ids)


@pytest.fixture(scope="module")
def qwen(tokenizer):
    template = (SHARED / "checkpoints/Qwen3.6.chat_template.jinja").read_text()
    return Tokenizer(tokenizer.backend, template, {}, DEMO)


@needs_shared
def test_what_qwens_template_writes_is_parsed_back_and_is_what_transformers_writes(qwen):
    from transformers.utils.chat_template_utils import render_jinja_template

    arguments = {"path": "a\nb", "line": 3, "force": False, "tags": ["x", {"y": 1}], "limit": 0.5}
    calls = [{"function": {"name": "edit", "arguments": arguments}}] * 2
    asked = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Fix it"}]
    messages = [*asked, {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm.", "tool_calls": calls}]
    tools = {"tools": [{"type": "function", "function": {"name": "edit", "parameters": SCHEMAS["edit"]}}]}
    whole = qwen.render(messages, tools)
    theirs = render_jinja_template([messages], chat_template=qwen.template, add_generation_prompt=True, **tools)
    assert whole == theirs[0][0]
    reply = whole.removeprefix(qwen.render(asked, tools)).partition("<|im_end|>")[0]
    wanted = [Text("reasoning", "Hm."), Text("content", "Yes."), *[Call("edit", arguments)] * 2]
    assert parsed(reply, reasoning=chat_prompt(qwen, asked, tools).reasoning) == wanted


@needs_shared
def test_a_border_survives_the_dropping_of_reasoning(qwen):
    asked = [{"role": "user", "content": "Tell me of sockets. " * 9}]
    later = [*asked, {"role": "assistant", "content": "No.", "reasoning_content": "Hm."}, *asked]
    first, second = (chat_prompt(qwen, messages, {}) for messages in (asked, later))
    border = first.borders[-1]
    assert second.ids[: len(first.ids)] != first.ids
    assert second.ids[:border] == first.ids[:border] and border > len(first.ids) - 8


@needs_shared
def test_a_border_survives_a_tool_loop_whose_reasoning_is_not_sent_back(qwen):
    merging = tokenizers.Tokenizer.from_str(qwen.backend.to_str())
    merging.add_tokens(["\n\n"])  # as Qwen's has it
    qwen = Tokenizer(merging, qwen.template, {}, DEMO)
    called = [{"role": "assistant", "content": "Wait."}, {"role": "tool", "content": "A long result. " * 9}]
    messages = [{"role": "user", "content": "Go"}, *called]
    first, second = chat_prompt(qwen, messages, {}), chat_prompt(qwen, messages + called, {})
    border = first.borders[-1]
    assert second.ids[:border] == first.ids[:border] and border > len(first.ids) - 8


def test_the_terminal_chat_reuses_its_history_and_colours_drafts(command, monkeypatch):
    question = "Explain: sockets, and how a program opens one, writes to it and closes it again"
    typed = f"\ufeff{question}\r\n\r\nExplain: lists\r\n/reset\r\nExplain: \\\r\nsets\r\n/QUIT\r\nunread\r\n"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
    status, out, err = command("mtp", "chat", "--backend", "cpu", "--max-tokens", 24, "--color")
    reused = list(map(int, re.findall(r"tok/s; \d+ of \d+ drafts accepted .*?; (\d+) of", err)))
    assert status == 0 and reused[0] == reused[2] == 0 < reused[1] and len(reused) == 3
    plain = command("mtp", "generate", "--backend", "cpu", "--max-tokens", 24, "--prompt", question).out
    assert "\x1b[32m" in out and re.sub("\x1b.*?m", "", out).startswith(plain)
