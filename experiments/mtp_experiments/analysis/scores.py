"""Scores an answer against its prompt's reference, from 0 to 1. Nothing that a model wrote is ever run."""

import json
import math
import re
import string
from collections.abc import Callable, Iterable
from contextlib import suppress
from fractions import Fraction
from typing import Any

from mtp import MtpError
from mtp.chat.calls import Call
from mtp.chat.gemma import GEMMA
from mtp.chat.markup import QWEN
from mtp.chat.parser import Dialect, Parser
from mtp.prompt_files import PromptRecord

Record = dict[str, Any]  # the prompt's fields, with its `prompt` and `reference`
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+|/[1-9]\d*)?")
_EDIT = re.compile(r"^<{5,9} SEARCH *\n(.*?)^={5,9} *\n(.*?)^>{5,9} REPLACE", re.DOTALL | re.MULTILINE)


def _answer(reply: str) -> str:
    """The reply without its reasoning."""
    for tags in (QWEN, GEMMA):
        reply = reply.rpartition(tags.thought)[2].partition(tags.think)[0]
    return reply.replace("\r\n", "\n")


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).strip(string.whitespace + ".!\"'`*")


def exact(reply: str, record: Record) -> bool:
    return _plain(_answer(reply)) == _plain(record["reference"])


def final_number(text: str) -> Fraction | None:
    """The first number after the last `####` or in the last `\\boxed`, or else the last number."""
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text.replace("\u2212", "-").replace("{,}", ","))
    *before, marked = re.split(r"####|\\boxed", text)
    found = (before and _NUMBER.findall(marked)[:1]) or _NUMBER.findall(text)[-1:]
    with suppress(ValueError, IndexError):
        return Fraction(re.sub("[,$]", "", found[0]))
    return None


def number(reply: str, record: Record) -> bool:
    return final_number(_answer(reply)) == final_number(record["reference"])


def edit(reply: str, record: Record) -> bool:
    """Whether each block's search text is in the file just once, and the blocks make the reference of it."""
    text, wanted = (each.replace("\r\n", "\n").rstrip("\n") + "\n" for each in (record["file"], record["reference"]))
    blocks = _EDIT.findall(_answer(reply))
    for search, replacement in blocks:
        first, last = (find(f"\n{text}", f"\n{search}") for find in (str.find, str.rfind))  # at the start of a line
        if not search or not 0 <= first == last:
            return False
        text = text[:first] + replacement + text[first + len(search) :]
    return bool(blocks) and text.rstrip("\n") == wanted.rstrip("\n")


def _schemas(record: Record) -> dict[str, Any]:
    functions = (tool.get("function", tool) for tool in record["tools"])
    return {function["name"]: function.get("parameters") or {} for function in functions}


def _fits(call: Call, schema: Any) -> bool:
    import jsonschema
    import referencing

    nothing: Any = referencing.Registry()  # so that no `$ref` is fetched
    return bool(jsonschema.Draft202012Validator(schema, registry=nothing).is_valid(call.arguments))


def _wanted_calls(reference: str | None) -> list[Call] | None:
    """The calls that a reference holds as JSON, if it does."""
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        given = json.loads(reference or "")
        calls = [call.get("function", call) for call in (given if isinstance(given, list) else [given])]
        return [Call(c["name"], json.loads(a) if isinstance(a := c["arguments"], str) else a) for c in calls]
    return None


def tool_call(reply: str, record: Record) -> bool:
    """Whether it calls offered tools as their schemas ask, and as the reference does if that is a call."""
    schemas, wanted = _schemas(record), _wanted_calls(record["reference"])
    dialect = Dialect(schemas=schemas, tags=GEMMA if GEMMA.call in reply else QWEN)
    calls = [p for p in Parser(dialect).feed(_answer(reply), final=True) if isinstance(p, Call)]
    return bool(calls) and all(_fits(call, schemas[call.name]) for call in calls) and wanted in (None, calls)


def _has_tools(record: Record) -> bool:
    with suppress(KeyError, TypeError, AttributeError):
        return bool(_schemas(record))
    return False


def _is_numeric(record: Record) -> bool:
    return "####" in record["reference"] or bool(_NUMBER.fullmatch(record["reference"].strip()))


_SCORERS = {"exact": exact, "number": number, "edit": edit, "tool_call": tool_call}
_NEEDS = {"edit": "a `file` and a reference", "tool_call": "`tools`", "number": "a number in its reference"}


def _record(prompt: str, reference: str | None, fields: str | None) -> Record:
    return {key.lower(): v for key, v in json.loads(fields or "{}").items()} | {
        "prompt": prompt,
        "reference": reference,
    }


class Scorer:
    """A built-in score, or the user's function of the reply and the record."""

    def __init__(self, name: str, function: Callable[[str, Record], Any] | None = None) -> None:
        self._name, self._function = name, function

    def _kind(self, record: Record) -> str | None:
        """The built-in score that applies to the record."""
        fitting = ["tool_call"] * _has_tools(record)
        if record["reference"] is not None:
            is_number = final_number(record["reference"]) is not None and (self._name != "auto" or _is_numeric(record))
            fitting += ["edit"] * isinstance(record.get("file"), str) + ["number"] * is_number + ["exact"]
        return next((name for name in fitting if self._name in ("auto", name)), None)

    def check(self, prompts: Iterable[PromptRecord]) -> None:
        records = (_record("", answer, p.fields) for p in prompts for answer in p.references or [None])
        if not self._function and not any(map(self._kind, records)):
            needs = _NEEDS.get(self._name, "a reference answer")
            raise MtpError(f"no prompt has {needs}, so none can be scored; give prompts that do, or drop --score")

    def __call__(self, trial: dict[str, Any]) -> dict[str, Any]:
        """The trial's columns. A scorer that fails costs the score, and not the trial."""
        record = _record(trial["prompt"], trial["reference"], trial["fields"])
        if (name := self._name if self._function else self._kind(record)) is None:
            return {}
        try:
            score = (self._function or _SCORERS[name])(trial["text"], record)
            if score is not None and not math.isfinite(score := float(score)):
                raise ValueError(f"it returned {score}")
        except Exception as error:
            text = f"the score {name} failed, so the answer has none ({type(error).__name__}: {error!s:.200})"
            return {"remarks": [*trial.get("remarks", ()), text], "warnings": [*trial.get("warnings", ()), text]}
        return {"score": score, "scorer": name}
