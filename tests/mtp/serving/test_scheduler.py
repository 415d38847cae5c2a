"""Requests from their bodies to their replies, without HTTP: grammars, templates, and failures."""

import json
import queue
import shutil
from contextlib import contextmanager
from dataclasses import replace

import jsonschema
import pytest

import mtp
from environment import needs_mlx
from mtp.chat.calls import Call
from mtp.model import DEMO
from mtp.serving.errors import ApiError
from mtp.serving.requests import RequestReader
from mtp.serving.scheduler import Job, Scheduler
from mtp.serving.schemas import ChatBody, parse_body

ASKED = [{"role": "user", "content": "Explain: sockets"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "what": {"type": "string", "maxLength": 24},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 2},
        "unit": {"type": "string", "enum": ["°C", "°F"]},
    },
    "required": ["what", "days"],
    "additionalProperties": False,
    "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 31}},
}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}}
PLAIN = SCHEMA | {"properties": SCHEMA["properties"] | {"what": {"type": "boolean"}}}  # the XML form can hold it
PARAMETERS = {"bounded": SCHEMA, "plain": PLAIN, "bare": None}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in PARAMETERS.items()]


class Engine:
    def __init__(self, model, scheduler):
        self.scheduler, self.reader = scheduler, RequestReader(model, {"max_tokens": 300}, None)

    def choices(self, options=(), **body):
        choices = self.reader.choices(parse_body(ChatBody, json.dumps({"messages": ASKED} | body).encode(), 0))
        return [replace(choice, options=choice.options | dict(options)) for choice in choices]

    def replies(self, choices):
        """For each, its error, or its text, calls and last update."""
        queues = [queue.SimpleQueue() for _ in choices]
        self.scheduler.submit([Job("a", 0, choice, own.put) for choice, own in zip(choices, queues, strict=True)])
        for own in queues:
            parts = []
            while not isinstance(update := own.get(timeout=60), ApiError):
                parts += update.parts
                if update.finish_reason:
                    break
            text = "".join(part.text for part in parts if not isinstance(part, Call) and part.kind == "content")
            yield update if isinstance(update, ApiError) else (text, [p for p in parts if isinstance(p, Call)], update)


@contextmanager
def started(folder, **options):
    scheduler = Scheduler(8, 64, 0)
    try:
        yield Engine(scheduler.start(lambda: mtp.load(folder, **options)), scheduler)
    finally:
        scheduler.stop()
        scheduler.join()


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """The demo, with a template that has a place for tools in the XML form, and shows what else it is given."""
    folder = shutil.copytree(DEMO, tmp_path_factory.mktemp("tools") / "model")
    shown = "{# tools <function= #}{{ reasoning_effort }}{% for m in messages %}{{ m.reasoning }}{% endfor %}"
    (folder / "chat_template.jinja").write_text(shown + (DEMO / "chat_template.jinja").read_text())
    with started(folder, backend="cpu", threads=1) as running:
        yield running


@pytest.mark.parametrize("verifier", ["coupled", "rejection", "block"])
def test_sampled_replies_fit_their_schema(engine, verifier):
    options = {"verifier": verifier, "drafter": "head+lookup", "block_size": 4}
    for text, _, last in engine.replies(engine.choices(options, **FORMAT, n=4, seed=0, temperature=1)):
        assert last.finish_reason == "stop"
        jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize("temperature", [0, 1])
def test_drafts_leave_a_constrained_reply_as_it_is(engine, temperature):
    asked = FORMAT | {"temperature": temperature, "seed": 5, "logit_bias": {"300": 3}, "min_tokens": 9}
    ways = [{"block_size": 1}, {"block_size": 2}, {"block_size": 6}, {"block_size": 4, "drafter": "lookup"}]
    replies = list(engine.replies([choice for way in ways for choice in engine.choices(way, **asked)]))
    assert len({text for text, *_ in replies}) == 1
    assert replies[2][2].usage.accepted > 0 < replies[2][2].usage.rejected


@needs_mlx
@pytest.mark.slow
def test_a_grammar_on_mlx(tiny_model):
    asked = {"response_format": {"type": "json_object", "schema": {"enum": [[1], [2]]}}, "reasoning_effort": "none"}
    with started(tiny_model(), backend="mlx", dtype="float32") as running:
        [(text, _, last)] = running.replies(running.choices(**asked, logit_bias=dict.fromkeys(range(197, 222), -100)))
    assert json.loads(text) in ([1], [2]) and last.finish_reason == "stop"


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", set(PARAMETERS)),
        *((named(name), {name}) for name in PARAMETERS),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named("plain")]}}, {"plain"}),
    ],
    ids=["required", *PARAMETERS, "allowed"],
)
def test_a_forced_call_fits_its_tool(engine, choice, names):
    asked = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "n": 2, "seed": 0, "temperature": 1}
    for text, [call], last in engine.replies(engine.choices(**asked)):
        assert (text, last.finish_reason) == ("", "tool_calls") and call.name in names
        jsonschema.validate(call.arguments, PARAMETERS[call.name] or {"maxProperties": 0})


def permits(engine, text, **body):
    [choice] = engine.choices(**body)
    matcher, ids = choice.rules.matcher, [*mtp.load(backend="cpu").checkpoint.tokenizer.encode(text), 2045]
    return all(matcher.permitted(ids[:at])[token] for at, token in enumerate(ids))


def test_a_strict_tool_binds_calls_and_leaves_prose_free(engine):
    parameters = {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}, "required": ["city"]}
    asked = {"tools": [{"function": {"name": "f", "parameters": parameters, "strict": True}}]}
    call = "<tool_call>\n<function=f>\n<parameter=city>\na < b\n</parameter>\n%s</function>\n</tool_call>"
    days = "<parameter=days>\n%s\n</parameter>\n"
    assert permits(engine, "No <b>need</b>.", **asked)
    assert permits(engine, f"Hm.\n</think>\n\nWell.\n\n{call % ''}\n{call % days % 2}", reasoning_effort="low", **asked)
    assert not permits(engine, call % days % "two", **asked)


def test_a_strict_tool_that_cannot_be_enforced_is_still_served(engine):
    parameters = {"properties": {"days": {"type": "array", "uniqueItems": True}}}
    tools = [{"function": {"name": "f", "parameters": parameters, "strict": True}}]
    with pytest.warns(mtp.MtpWarning, match="not enforced.*uniqueItems"):
        assert len(engine.choices(tools=tools)) == 1
    with pytest.raises(ApiError, match="uniqueItems"):
        engine.choices(tools=tools, tool_choice="required")


def test_effort_and_reasoning_reach_the_template(engine):
    earlier = {"role": "assistant", "content": None, "refusal": "No.", "reasoning_content": "Because."}
    [choice] = engine.choices(messages=[*ASKED, earlier, *ASKED], reasoning_effort="max")
    text = mtp.load(backend="cpu").checkpoint.tokenizer.decode(choice.ids)
    assert text.startswith("maxBecause.") and "assistant\nNo.<|im_end|>" in text and text.endswith("<think>\n")


@pytest.mark.parametrize("step", ["__init__", "observe", "propose", "observer"])
def test_one_requests_exception_fails_it_alone(engine, step, capsys):
    def fail(*_):
        raise RuntimeError("broken")

    broken = type("Broken", (mtp.Drafter,), {"propose": lambda *_: [], step: fail})
    engine.scheduler.observers[:] = [fail] * (step == "observer")
    good = engine.choices(max_tokens=12)
    first, bad, last = engine.replies([*good, *engine.choices({"drafter": broken}, max_tokens=12), *good])
    engine.scheduler.observers.clear()
    assert first[0] == last[0] != "" and "Traceback" in capsys.readouterr().err
    assert bad[0] == first[0] if step == "observer" else bad.status == 500 and "broken" in str(bad)
