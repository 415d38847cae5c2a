"""Gemma 4's reasoning and calls, through the parser, the grammar and the server."""

import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gemma
from mtp.chat.calls import Call
from mtp.chat.gemma import GEMMA, QUOTE
from mtp.chat.parser import Text
from mtp.serving.grammars import Form
from mtp.serving.matching import Compiler
from mtp_experiments.analysis.scores import tool_call
from mtp_runtime.read.opening import open_checkpoint
from replies import parsed
from served import serving

THOUGHT = "<|channel>thought\nLook first.\n<channel|>"
PLACE = {
    "type": "object",
    "properties": {"lat": {"type": "number"}, "tags": {"type": "array", "items": {"type": "string"}}},
}
WEATHER = {
    "type": "object",
    "properties": {
        "unit": {"type": "string", "enum": ["c", "f"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "at": {"anyOf": [{"$ref": "#/$defs/place"}, {"type": "null"}]},
    },
    "required": ["days"],
    "$defs": {"place": PLACE},
}


def written(value):
    """A value as Gemma's template writes it."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{written(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(written, value))}]"
    return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else json.dumps(value)


def call(name="edit", **arguments):
    return f"<|tool_call>call:{name}{written(arguments)}<tool_call|>"


def read(reply, **dialect):
    """The parts, which are the same if it comes whole, letter by letter, or cut at any one place."""
    whole = parsed([reply], tags=GEMMA, **dialect)
    for pieces in ([*reply, ""], *([reply[:at], reply[at:]] for at in range(len(reply)))):
        assert parsed(pieces, tags=GEMMA, **dialect) == whole, pieces
    return whole


A, EDIT_A = call(path="a"), Call("edit", {"path": "a"})
LOOK = Text("reasoning", "Look first.")


@pytest.mark.parametrize(
    ("reply", "dialect", "parts"),
    [
        (f"{THOUGHT}On it.{A}{call(line=2)}", {}, [LOOK, Text("content", "On it."), EDIT_A, Call("edit", {"line": 2})]),
        ("Look first.<channel|>\nYes <think>", {"reasoning": True}, [LOOK, Text("content", "Yes <think>")]),
        ("<|channel>thought\n<channel|>No.<channel|>", {}, [Text("content", "No.")]),
        (f"So{THOUGHT} yes", {}, [Text("content", "So"), LOOK, Text("content", " yes")]),
        (f"<|channel>thought\nLook first.{A}", {}, [LOOK, EDIT_A]),
        (THOUGHT[:-10], {"cut": True}, [LOOK]),
        (A[:-16], {"cut": True}, []),
        (A[:-12] + A[:-12], {}, [EDIT_A, EDIT_A]),
        (A + A, {"one_call": True}, [EDIT_A]),
        (f"{THOUGHT}a. b{THOUGHT}", {"stops": ["."]}, [LOOK, Text("content", "a")]),
        ('<|tool_call>call:edit{"path": "a"}<tool_call|>', {}, [EDIT_A]),
        ("<|tool_call>call:edit{path:a b,limit:None}", {}, [Call("edit", {"path": "a b", "limit": None})]),
        (call(line="7", path="7"), {}, [Call("edit", {"line": 7, "path": "7"})]),
        *((text, {}, [Text("content", text)]) for text in (call("other"), "<|tool_call>call:edit{[}<tool_call|>")),
        (A, {"schemas": None}, [Text("content", A)]),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "",
)
def test_a_reply_comes_apart_however_it_is_cut(reply, dialect, parts):
    assert read(reply, **dialect) == parts


TEXTS = st.lists(st.sampled_from([*"a{}[],:\"'\\\n <é", "<tool_call|>", "<|tool_call>", "true"]), max_size=6).map(
    "".join
)
LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS
KEYS = st.sampled_from(["a", "two words", "x-y", "true", "1"])


@given(
    st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=6), st.integers(0, 99)
)
def test_any_value_comes_back_as_it_was_written(value, at):
    reply = call(any=value)
    assert parsed([reply[:at], reply[at:]], tags=GEMMA) == [Call("edit", {"any": value})]


def test_a_sweep_scores_its_calls():
    record = {"tools": [{"function": {"name": "weather", "parameters": WEATHER}}], "reference": None}
    assert [tool_call(THOUGHT + call("weather", days=days), record) for days in (3, 10)] == [True, False]


@pytest.mark.parametrize("layout", [None, "gguf"])
def test_the_grammar_takes_calls_that_fit_and_no_others(tiny_model, layout):
    checkpoint = open_checkpoint(tiny_model("26b", layout=layout))
    odd = {"type": "object", "properties": {"code": {"type": "string", "pattern": "^[a-c]+$"}}}
    form, compiler = Form(tools={"weather": WEATHER, "odd": odd, "now": None}), Compiler(checkpoint)

    def takes(reply):
        matcher = compiler.matcher(form, None)
        for token in checkpoint.tokenizer.encode(f"{reply}<|tool_response>", add_special=False):
            if not matcher.permitted(())[token]:
                return False
            matcher.advance([token])
        return True

    whole = call("weather", at={"lat": -1.5, "tags": ["a, {b}", ""]}, days=3, unit="c")
    assert takes(THOUGHT + whole + call("now")) and takes(call("weather", at=None, days=1))
    assert takes('<|tool_call>call:odd{"code":"ab"}<tool_call|>')
    wrong = (call("weather"), call("weather", days=10), call("weather", days=1, unit="k"), call("other"), "Hello")
    assert not any(map(takes, (*wrong, '<|tool_call>call:odd{"code":"x"}<tool_call|>')))


@pytest.mark.slow
def test_the_server_gives_its_reasoning_and_its_calls(tiny_model):
    flat = WEATHER | {"properties": {key: WEATHER["properties"][key] for key in ("unit", "days")}}
    tools, ids = [{"type": "function", "function": {"name": "weather", "parameters": flat}}], gemma.SPECIAL.index
    # These make the seeded model open its channel, and soon close it.
    bias = {ids("<|channel>"): 100, ids("<channel|>"): 4, gemma.tokenizer().convert_tokens_to_ids("a"): 7}
    asked = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "logit_bias": bias, "seed": 0}
    with serving("--model", tiny_model("26b"), "--backend", "cpu") as server:
        (choice,) = server.chat(**asked, reasoning_effort="high", temperature=1, max_tokens=400).choices
    (made,) = choice.message.tool_calls
    jsonschema.validate(json.loads(made.function.arguments), flat)
    assert (choice.finish_reason, made.function.name) == ("tool_calls", "weather") and not choice.message.content
    assert "a" in choice.message.reasoning_content and "channel" not in choice.message.reasoning_content
