"""A prompt beyond the context is refused before most of it is tokenized."""

import io
import time

import pytest

import mtp
from mtp.engine.prompts import MOST_TO_CUT, encode, prompt_ids
from mtp.training.questions import FilePrompts


@pytest.fixture(scope="module")
def model():
    return mtp.load(backend="cpu")


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize(("repeats", "cause"), [(3_000_000, "16,777,216 characters"), (790_000, "over 4096 tokens")])
def test_a_huge_text_is_refused_in_a_moment(model, raw, repeats, cause):
    began = time.process_time()
    with pytest.raises(mtp.MtpError, match=cause):
        mtp.generate(model, "hello wor " * repeats, raw=raw)
    assert time.process_time() - began < 2


def test_so_are_huge_tools_and_countless_messages(model):
    with pytest.raises(mtp.MtpError, match="16,777,216 characters"):
        encode(model.checkpoint, "Hi", variables={"documents": [{"text": "a" * 2**20}] * 17})
    with pytest.raises(mtp.MtpError, match="65,536 messages"):
        encode(model.checkpoint, [{"role": "user", "content": ""}] * 70_000, most=MOST_TO_CUT)


def test_what_fits_is_never_refused(model):
    checkpoint = model.checkpoint
    assert len(prompt_ids(checkpoint, "<|endoftext|>" * 4096, raw=True)) == 4096
    spaced = "<|endoftext|>" * 2000 + " " * 8000
    assert prompt_ids(checkpoint, spaced, raw=True) == checkpoint.tokenizer.backend.encode(spaced).ids
    unread = [{"role": "user", "content": "Hi", "reasoning": "hello wor " * 100_000}]
    assert prompt_ids(checkpoint, unread) == prompt_ids(checkpoint, "Hi")


def test_a_caller_that_cuts_gets_all_the_ids(model):
    assert len(encode(model.checkpoint, "<|endoftext|>" * 5000, raw=True, most=MOST_TO_CUT)) == 5000


def test_the_terminal_chat_refuses_it(command, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"hello wor " * 790_000)))
    status, _, err = command("mtp", "chat", "--backend", "cpu")
    assert status == 2 and "over 4096 tokens" in err


def test_training_leaves_it_out(model, tmp_path):
    (path := tmp_path / "prompts.txt").write_text("".join(f"Count to {n}\n" for n in range(16)) + "hello wor " * 50_000)
    with pytest.warns(mtp.MtpWarning, match="1 prompts .* over 2048 tokens"):
        questions = FilePrompts(model.checkpoint, path, 0, False, None)
    assert len({tuple(question.opening) for question in questions.take(0, 99)}) == 16
