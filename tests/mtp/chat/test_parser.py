"""Replies come apart as their models meant them, however they are cut."""

import itertools
import random

import pytest

from mtp.chat.calls import Call
from mtp.chat.parser import Dialect, Parser, Text
from replies import call, parsed

A, B = call(path="a"), call(line=2)
EDIT_A, EDIT_B = Call("edit", {"path": "a"}), Call("edit", {"line": 2})
BOTH, EDIT_BOTH = call(path="a", line=2), Call("edit", {"path": "a", "line": 2})
CLOSE = "\n</think>\n\n"


def thought(text):
    return Text("reasoning", text)


def said(text):
    return Text("content", text)


def read(reply, **dialect):
    """The parts, which are the same if it comes whole, letter by letter, or cut at any one place."""
    whole = parsed([reply], **dialect)
    assert parsed([*reply, ""], **dialect) == whole
    for at in range(len(reply)):
        assert parsed([reply[:at], reply[at:]], **dialect) == whole, at
    return whole


def test_reasoning_text_and_typed_calls_come_apart():
    reply = f"Look first.{CLOSE}On it.\n\n{call(path='007', line=7, force='True', tags='[1]', limit='null')}"
    arguments = {"path": "007", "line": 7, "force": True, "tags": [1], "limit": None}
    wanted = [thought("Look first."), said("On it."), Call("edit", arguments)]
    assert read(reply, reasoning=True) == read("<think>\n" + reply) == wanted
    assert read("<think>\n" + reply, reasoning=True) == wanted


@pytest.mark.parametrize(
    "value",
    [
        *("true", "  two\n lines ", "</parameter> inside", "a </tool_call> b", '"quoted"', "", "a\n</think>\nb"),
        *("use <parameter=x> here", "<parameter=x>1</parameter>", "ends in </parameter>", "<path>a</path>"),
        *("a\n</function>\nb", f"Write:\n{B}\nto edit.", B, "a\n"),
    ],
)
def test_a_string_stays_as_it_was_written(value):
    assert read(call(path=value, line="many")) == [Call("edit", {"path": value, "line": "many"})]
    assert read(call(line=1, path=value)) == [Call("edit", {"line": 1, "path": value})]


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("tags", "['red', \"it's\"]", ["red", "it's"]),
        ("tags", '["one\ntwo"]', ["one\ntwo"]),
        ("tags", "[True, None, false, -1.5, (1, 2),]", [True, None, False, -1.5, [1, 2]]),
        ("more", "{'a': {'b': null}}", {"a": {"b": None}}),
        *(("tags", text, text) for text in ("[print(1)]", "[1e999]", "[{1, 2}]", "[b'x']", "red, blue", "[" * 999)),
        ("path", "['red']", "['red']"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_arrays_and_objects_may_be_python_literals(key, written, value):
    assert parsed([call(**{key: written})]) == [Call("edit", {key: value})]


@pytest.mark.parametrize(
    "reply",
    [
        BOTH.removesuffix("\n</tool_call>"),
        BOTH.removesuffix("\n</function>\n</tool_call>"),
        BOTH.removeprefix("<tool_call>\n"),
        BOTH.replace("</function>\n", ""),
        BOTH.replace("</parameter>\n", "", 1),
        BOTH.replace("</parameter>\n", ""),
        BOTH.replace("</parameter>\n", "").replace("</function>\n", ""),
        BOTH.replace("</parameter>\n", "</parameter>\n" * 2),
        BOTH.replace("a\n</parameter>", "a\n</path>").replace("2\n</parameter>", "2\n</parameter>\n</line>"),
        BOTH.replace("</function>", "</function>\n</function>\n</function_invocation>"),
        BOTH.replace("<parameter=line>", "</function>\n<parameter=line>"),
        BOTH.replace("\n", ""),
        f"<tool_call>\n{BOTH}\n</tool_call>\n</think>",
        f"</think>\n\n{BOTH}\n<tool_call>\n</tool_call>",
        '<tool_call>\n{"name": "edit", "arguments": {"path": "a", "line": 2}}\n</tool_call>',
        '<tool_call>\n{"name": "edit", "arguments": {"path": "a", "line": "2"}}',
        '<tool_call>\n{"name": "edit", "arguments": {"path": "a", "line": 2}\n</tool_call>',
        '<tool_call>{"arguments": "{\\"path\\": \\"a\\", \\"line\\": 2}", "name": "edit"}</tool_call>',
        "<tool_call>\n{'name': 'edit', 'parameters': {'path': 'a', 'line': 2}}\n</tool_call>",
    ],
)
def test_a_call_survives_stray_and_missing_tags(reply):
    assert read(reply) == [EDIT_BOTH]
    assert read(f"On it.\n\n{reply}\n{A}") == [said("On it."), EDIT_BOTH, EDIT_A]


def test_a_json_string_may_hold_tags_and_braces():
    reply = '<tool_call>\n{"name": "edit", "arguments": {"path": "}\\"</tool_call>\nit\'s"}}\n</tool_call>'
    assert read(reply) == [Call("edit", {"path": "}\"</tool_call>\nit's"})]


@pytest.mark.parametrize(
    "reply",
    [
        call("unknown"),
        "Wrap calls in <tool_call></tool_call> tags.",
        A.replace("</function>", "<parameter=path>\nb\n</parameter>\n</function>"),
        "<tool_call>just words</tool_call> and more",
        "The </think> tag, like `<think>` and <tool_call>, is markup; a < b.",
        "```\n<think>\nx\n</think>\n<function=edit>\n</function>\n</tool_call>\n```\n",
        f"Write `{A}` for that.",
    ],
)
def test_what_is_no_call_comes_back_as_it_was(reply):
    assert read(reply) == [said(reply)]


def test_a_reply_that_ends_inside_its_last_value_is_a_call():
    assert read(A.partition("\n</parameter>")[0]) == [EDIT_A]


def test_the_token_limit_leaves_a_whole_call_or_nothing():
    whole = BOTH.index("</function>") + len("</function>")
    for length in range(len("<tool_call>"), len(BOTH) + 1):
        assert parsed(f"On it.\n{BOTH[:length]}", cut=True) == [said("On it."), *[EDIT_BOTH] * (length >= whole)]


@pytest.mark.parametrize("schemas", [{}, {"schemas": None}])
@pytest.mark.parametrize(
    "reasoning",
    [
        "A <tool_call> tag is not needed.",
        "No need for <tool_call>",
        "It has `</think>` and '</think>' in it.",
        "I write </think> last, and <think>...</think>, in short.",
        "The form is:\n```\n<think>\nx\n</think>\n```\nGood.",
        "It starts <tool_call>\n<function=edit>\n<parameter=path>\nand so on.",
        'It starts <tool_call>{"name": "ed and so on.',
        f"I could write\n{A}\nbut I know it.",
    ],
)
def test_what_reasoning_mentions_stays_in_it(reasoning, schemas):
    assert read(f"{reasoning}{CLOSE}Four.", reasoning=True, **schemas) == [thought(reasoning), said("Four.")]
    assert read(reasoning, reasoning=True, cut=True, **schemas) == [thought(reasoning)]
    if not schemas:
        assert read(f"{reasoning}{CLOSE}{B}", reasoning=True) == [thought(reasoning), EDIT_B]


@pytest.mark.parametrize(
    ("reply", "wanted"),
    [
        (f"So.\n\n{A}", [EDIT_A]),
        (f"So.\n\n{A}\n{B}{CLOSE}", [EDIT_A, EDIT_B]),
        (f"So.\n\n{A.removesuffix('</tool_call>')}</think>", [EDIT_A]),
        (f"So.\n\n{A}{CLOSE}{A}", [EDIT_A]),
        (f"So.\n\n{A}{CLOSE}{B}", [EDIT_B]),
        (f"So.\n\n{A}{CLOSE}On it.", [said("On it."), EDIT_A]),
        ("So.</think>Four.", [said("Four.")]),
        ("So. </think> Four.", [said("Four.")]),
        (f"So.{CLOSE}</think>\n\nFour.\n</think>", [said("Four.")]),
        (f"So.{CLOSE}One.{CLOSE}Two.</tool_call>", [said("One.\nTwo.")]),
        (f"So.{CLOSE}One.\n\n{A}\n{A}\nTwo.", [said("One."), EDIT_A, EDIT_A, said("\n\nTwo.")]),
    ],
)
def test_calls_in_reasoning_come_once_and_no_marker_leaks(reply, wanted):
    assert read(reply, reasoning=True) == [thought("So."), *wanted]


def test_a_call_amid_reasoning_counts_if_no_answer_follows():
    reasoning = f"So.\n{A}\nYes:\n{A}\nThat does it."
    assert read(reasoning + CLOSE, reasoning=True) == read(reasoning, reasoning=True) == [thought(reasoning), EDIT_A]
    assert read(reasoning, reasoning=True, cut=True) == [thought(reasoning)]


def test_a_stop_string_ends_only_the_answers_prose():
    assert read("a STOP b</think>c STOP d", reasoning=True, stops=["STOP"]) == [thought("a STOP b"), said("c ")]
    reply = f"Go.\n\n{call(path='a STOP b')}\nc STOP {A}"
    assert read(reply, stops=["STOP"]) == [said("Go."), Call("edit", {"path": "a STOP b"}), said("\n\nc ")]
    assert read(f"{A}\n{B}", stops=["\n"]) == [EDIT_A, EDIT_B]
    assert read(f"{A}\n{B}", stops=["</tool_call>"]) == read(f"{A}\n{B}", one_call=True) == [EDIT_A]
    assert read(f"Go.{A}", stops=["<tool_call>"]) == [said("Go.")]


def test_ordinary_parts_are_not_held_back():
    parser = Parser(Dialect(reasoning=True, schemas={"edit": None}))
    pieces = ["A <tool_call> tag", " or `</think>`.", CLOSE, "a <b", "\n" + A]
    shown = ["".join(part[-1] if isinstance(part, Text) else part.name for part in parser.feed(p)) for p in pieces]
    assert shown == [*pieces[:2], "", "a <b", "edit"]
    parser = Parser(Dialect(stops=["\n"]))
    assert parser.feed("a\n") == [said("a")] and parser.ended


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=edit>", "</function>", "<parameter=line>"),
    *("<parameter=path>", "</parameter>", "</path>", "\n", "\n", "\n\n", " ", "<", "</t", ">", "7", "é", "ab", "abc"),
    *("`", "\n```", '"', "'", ".", "STOP", "{", "}", '{"name": "edit"', CLOSE, A, B, A[:-13], A[:-25], A[:-37]),
]


def random_reply(chance, most):
    dialect = {name: chance.random() < 0.4 for name in ("reasoning", "one_call", "cut")}
    dialect["stops"] = chance.sample(["STOP", "bc", "abca", "\n\n", "</f", " "], chance.choice([0, 0, 1, 3]))
    dialect |= {"schemas": None} if chance.random() < 0.2 else {}
    return "".join(chance.choices(FRAGMENTS, k=chance.randint(1, most))), dialect


def cut_at(text, places):
    return [text[start:end] for start, end in itertools.pairwise([0, *sorted(places), None])]


def test_every_way_of_cutting_gives_the_same_parts():
    """All 32 ways that five random places allow, and the cut at every letter."""
    chance = random.Random(0)
    for _ in range(150):
        text, dialect = random_reply(chance, 12)
        whole, places = parsed([text], **dialect), chance.choices(range(len(text) + 1), k=5)
        assert parsed([*text, ""], **dialect) == whole, (text, dialect)
        for chosen in itertools.product([False, True], repeat=5):
            pieces = cut_at(text, itertools.compress(places, chosen))
            assert parsed(pieces, **dialect) == whole, (pieces, dialect)
