"""What train-head asks, from a prompt file."""

import json

import pytest

from mtp import MtpError
from mtp.model import resolve
from mtp.training.questions import FilePrompts
from mtp_runtime.read.opening import open_checkpoint


def test_token_ids_in_a_named_field_are_asked_as_they_are(tmp_path):
    checkpoint, path = open_checkpoint(resolve("demo")), tmp_path / "p.jsonl"
    path.write_text("\n".join(json.dumps({"prompt": "Unused", "input_ids": [0, n]}) for n in range(16)))
    asked = FilePrompts(checkpoint, path, 0, False, None, "input_ids").take(0, 16)
    assert sorted(question.opening for question in asked) == [(0, n) for n in range(16)]
    path.write_text("\n".join(json.dumps({"prompt_ids": [-1, n]}) for n in range(16)))
    with pytest.raises(MtpError, match="ids that the model lacks"):
        FilePrompts(checkpoint, path, 0, False, None)


def test_the_flag_reaches_the_reader(command, tmp_path):
    (tmp_path / "p.csv").write_text("ask\nOne\nTwo\n")
    flags = ("--out", "head", "--prompts", "p.csv", "--prompt-field", "ask", "--device", "cpu")
    assert "has 2 distinct prompts" in command("mtp", "train-head", *flags).error
