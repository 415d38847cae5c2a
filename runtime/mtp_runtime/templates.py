"""Chat templates, rendered as transformers renders them, within limits of time and size.

It uses Jinja directly: importing transformers' renderer takes longer than loading a model, and that has no limits.
"""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

_MAX_SOURCE = 2**18  # characters
_SECONDS, _SECONDS_PER_MESSAGE = 1.0, 0.0005  # of the thread's CPU time, so that a busy machine changes nothing
_REWRITES = 4  # a macro's text is written again by its caller
_BUDGET = "the budget"  # a variable that no template can spell
# The filters and methods whose result is as long as a number says.
_PADDING = {"batch", "center", "expandtabs", "indent", "ljust", "lipsum", "rjust", "slice", "tojson", "zfill"}
_WIDTH = re.compile(r"[%:][^%:}\d]{0,3}\.?(\d{7,20})")
_REASONING = ("reasoning_content", "thinking", "reasoning")


class Refusal(Exception):
    """A template's own objection to the messages."""


class Overflow(Exception):
    """The text being rendered has passed its limit."""


def characters(value: Any, most: int) -> int:
    """About how long a value is when written out. Counting stops once it is beyond `most`."""
    total, waiting = 0, [value]
    while waiting and total <= most:
        value = waiting.pop()
        if isinstance(value, str):
            total += len(value)
        elif isinstance(value, list | tuple | Mapping):
            total += 4 * len(value)
            waiting += value.values() if isinstance(value, Mapping) else value
    return total


class _Budget:
    """What is left to one rendering."""

    def __init__(self, seconds: float, size: int) -> None:
        self._seconds, self._deadline = seconds, time.thread_time() + seconds
        self._size, self._written = size, 0

    def allow(self, size: int) -> None:
        if size > self._size:
            raise Overflow

    def tick(self) -> None:
        if time.thread_time() > self._deadline:
            raise TimeoutError(f"it ran for over {self._seconds:.3g} s")

    def allow_call(self, name: str, subject: Any, arguments: Sequence[Any]) -> None:
        """Checks a filter or method before it runs, if its result can be far longer than what it is given."""
        text, size = subject if isinstance(subject, str) else "", 0
        if name in _PADDING:
            repeats = text.count({"indent": "\n", "expandtabs": "\t"}.get(name, "\0")) + 1
            size = repeats * max((number for number in arguments if isinstance(number, int)), default=0)
        elif name == "format":
            size = sum(map(int, _WIDTH.findall(text)))
        elif name == "replace" and len(arguments) > 1:
            size = text.count(str(arguments[0])) * len(str(arguments[1]))
        elif name == "join" and arguments and isinstance(subject, Sized) and isinstance(arguments[0], Sized):
            size = len(subject) * len(arguments[0])  # one is the separator, and the other the items
        self.allow(size)
        self.tick()

    def made(self, value: Any) -> Any:
        self.allow(len(value) if isinstance(value, str | list | tuple) else 0)
        return value

    def written(self, value: Any) -> Any:
        self._written += len(value) if isinstance(value, str) else characters(value, self._size)
        self.allow(self._written // _REWRITES)
        return value

    def looped(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self.tick()
            yield item


class _Metering(NodeTransformer):
    """Passes a template's loops, joined strings and output through its budget."""

    @staticmethod
    def _through(method: str, node: Any) -> nodes.Filter:
        return nodes.Filter(node, "budget", [nodes.Const(method)], [], None, None, lineno=node.lineno)

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = self._through("looped", node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = [self._through("written", part) for part in node.nodes]
        return self._through("made", node) if isinstance(node, nodes.Concat) else node


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: str) -> NoReturn:
    raise Refusal(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with transformers' additions, which asks the budget at each call, filter and product."""

    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
        self.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        plain = {**self.filters, "tojson": _to_json}
        self.filters = {name: self._metered(name, function) for name, function in plain.items()}
        self.filters["budget"] = pass_context(lambda context, value, method: getattr(context[_BUDGET], method)(value))

    @staticmethod
    def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @pass_context
        def metered(context: Context, /, value: Any, *args: Any, **kwargs: Any) -> Any:
            context[_BUDGET].allow_call(name, value, [*args, *kwargs.values()])
            return context[_BUDGET].made(context.call(function, value, *args, **kwargs))

        return metered

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `str.format`
        name = "lipsum" if function is self.globals["lipsum"] else getattr(method, "__name__", "")
        context[_BUDGET].allow_call(name, getattr(method, "__self__", None), [*args, *kwargs.values()])
        return context[_BUDGET].made(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = context[_BUDGET]
        if operator == "%":
            budget.allow_call("format", left, [])
        elif operator != "+" and isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > 2**16:
                raise OverflowError("a number is too large")
        elif operator == "*" and (isinstance(left, int) or isinstance(right, int)):
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            budget.allow(count * characters(repeated, 2**30))
        return budget.made(super().call_binop(context, operator, left, right))


@lru_cache(maxsize=16)
def _compiled(source: str) -> Template:
    if len(source) > _MAX_SOURCE:
        raise ValueError(f"it is over {_MAX_SOURCE:,} characters long")
    sandbox = _Sandbox()
    return sandbox.from_string(_Metering().visit(sandbox.parse(source)).set_environment(sandbox))


def _message(given: Mapping[str, Any]) -> dict[str, Any]:
    """A message without its empty fields, and with its reasoning under the names that templates read."""
    message = {key: value for key, value in given.items() if value is not None}
    reasoning = next((message[key] for key in _REASONING if key in message), None)
    return message if reasoning is None else {"thinking": reasoning} | message | {"reasoning_content": reasoning}


def rendered(source: str, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any], most: int) -> str:
    """The text that asks for the assistant's next turn, of at most `most` characters."""
    template = _compiled(source)
    budget = _Budget(_SECONDS + _SECONDS_PER_MESSAGE * len(messages), most)
    defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
    fixed = {"messages": list(map(_message, messages)), _BUDGET: budget}
    return str(budget.made(template.render({**defaults, **variables, **fixed})))
