"""Records in the forms of public benchmarks and logs. Their texts are made up."""

import json

import numpy as np
import pandas as pd
import pytest

from mtp import MtpError, MtpWarning
from mtp.prompt_files import as_json_lines, read_json_lines, read_prompts

pytestmark = pytest.mark.filterwarnings("error::mtp.MtpWarning")


def chat(**said):
    return [{"role": role.rstrip("_"), "content": content} for role, content in said.items()]


def read(records, prompt_field=None):
    return read_json_lines(as_json_lines(records, "p"), "p", prompt_field)


def call(arguments):
    return {"id": "c", "type": "function", "function": {"name": "add", "arguments": arguments}}


def history(arguments, content):
    asked = {"role": "assistant", "content": content, "tool_calls": [call(arguments)]}
    return [*chat(user="Q"), asked, {"role": "tool", "tool_call_id": "c", "content": "5"}]


SHARED = [{"from": who, "value": text} for who, text in zip(["human", "gpt"] * 2, "QARB", strict=True)]
PARTS = [{"type": "text", "text": "Q"}, {"type": "text", "text": "R"}]
# The record; then its opening, later turns, references and id.
FORMS = {
    "GSM8K": ({"question": "Q", "answer": "#### 5"}, "Q", (), ("#### 5",), None),
    "HumanEval": (
        {"task_id": "H/0", "prompt": "\ndef f():\n", "canonical_solution": "  1"},
        "\ndef f():\n",
        (),
        ("  1",),
        "H/0",
    ),
    "Alpaca": ({"instruction": "Q", "input": "I", "output": "A", "text": "all"}, "Q\n\nI", (), ("A",), None),
    "Alpaca, no input": ({"instruction": "Q", "input": "", "output": "A"}, "Q", (), ("A",), None),
    "ShareGPT": ({"id": "s", "conversations": SHARED}, chat(user="Q", assistant="A", user_="R"), (), ("B",), "s"),
    "MT-Bench": ({"question_id": 81, "turns": ["Q", "R"], "reference": ["", "B"]}, "Q", ("R",), (None, "B"), "81"),
    "MT-Bench on the hub": ({"prompt_id": 0, "prompt": ["Q", "R"], "reference": []}, "Q", ("R",), (None,), "0"),
    "SPEED-Bench": ({"question_id": "e", "messages": chat(user="Q", user_="R")}, chat(user="Q"), ("R",), (None,), "e"),
    "OpenOrca": (
        {"system_prompt": "S", "question": "Q", "response": "A"},
        chat(system="S", user="Q"),
        (),
        ("A",),
        None,
    ),
    "prompt and its chat": ({"prompt": "Q", "messages": chat(user="Q", assistant="A")}, "Q", (), ("A",), None),
    "content parts": ({"prompt": chat(developer="S", user=PARTS)}, chat(system="S", user="QR"), (), (None,), None),
    "tool calls": ({"messages": history('{"a": 2}', None)}, history({"a": 2}, ""), (), (None,), None),
    "a batch's request": (
        {"custom_id": "r", "body": {"model": "m", "messages": chat(user="Q", user_="R")}},
        *(chat(user="Q", user_="R"), (), (None,), "r"),
    ),
    "a recording": (
        {"format_version": 1, "messages": chat(user="Q", user_="R", assistant="A")},
        *(chat(user="Q", user_="R", assistant="A"), (), (None,), None),
    ),
    "token ids": ({"prompt_ids": [0, 5]}, [0, 5], (), (None,), None),
}


@pytest.mark.parametrize("form", FORMS)
def test_published_forms(tmp_path, form):
    record, *expected = FORMS[form]
    (tmp_path / "p.jsonl").write_text(json.dumps(record))
    found = read_prompts(tmp_path / "p.jsonl") + read([record])
    if form != "content parts":  # a column has one type
        pd.DataFrame([record]).to_parquet(tmp_path / "p.parquet")
        found += read_prompts(tmp_path / "p.parquet") + read(pd.read_parquet(tmp_path / "p.parquet"))
    for prompt in found:
        assert [prompt.content, prompt.later_turns, prompt.references, prompt.id] == expected


def test_a_named_field_is_the_whole_prompt_and_the_rest_are_kept():
    [prompt] = read([{"prompt": "P", "Problem": "Q", "system": "S", "category": 0, "level": [1]}], "problem")
    assert (prompt.content, prompt.category) == ("Q", "0")
    assert json.loads(prompt.fields) == {"prompt": "P", "system": "S", "category": 0, "level": [1]}


def test_a_frame_with_gaps_and_a_named_index():
    columns = {
        "prompt": ["a", "b"],
        "category": [None, "c"],
        "answer": [np.nan, 2],
        "at": pd.to_datetime([None, "2025"]),
    }
    prompts = read(pd.DataFrame(columns, pd.Index([7, 9], name="id")))
    assert [(p.id, p.category, p.references) for p in prompts] == [("7", "general", (None,)), ("9", "c", ("2",))]


@pytest.mark.parametrize(
    ("record", "contents", "words"),
    [
        ({"prompt": "Q", "messages": chat(system="S", user="Q")}, ["Q"], "`messages` says more"),
        ({"prompt": "Q", "system": "S"}, ["Q"], "without `system`"),
        ({"question": "Q", "choices": ["a", "b"]}, ["Q"], "without `choices`"),
        ({"messages": chat(usr="Q")}, [chat(usr="Q")], "a role"),
        ({"conversations": []}, [], "left out"),
        ({"conversations": SHARED[1:2]}, [], "left out"),
        ({"turns": ["FULL BENCHMARK DATA SHOULD BE FETCHED FROM THE SOURCE"]}, [], "placeholder is left out"),
    ],
)
def test_what_is_not_sent_draws_one_warning(record, contents, words):
    with pytest.warns(MtpWarning, match=f"record 2 and 1 more: .*{words}") as said:
        assert [prompt.content for prompt in read(["First", record, record])] == ["First", *contents * 2]
    assert len(said) == 1


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"problem": "Q", "level": 1}, "--prompt-field: problem, level"),
        ({"instruction": "I", "question": "Q"}, "could each be the prompt"),
        ({"messages": chat(user=[{"type": "image_url", "image_url": {}}])}, "name no image"),
        ({"messages": chat(user=[{"type": "input_audio", "input_audio": {}}])}, "part of type input_audio"),
        ({"messages": history("{", None)}, "arguments are a JSON object"),
        ({"prompt_ids": ["a"]}, "not a list of token ids"),
        ({"prompt": "Q", "format_version": 2}, "newer"),
    ],
)
def test_bad_records(record, words):
    with pytest.raises(MtpError, match=f"record 1: .*{words}"):
        read([record])
