"""From a checked body to the sequences to decode. This touches no back end, so any thread may run it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from mtp_kernels.errors import MtpError

from ..chat.parser import Dialect
from ..chat.prompting import UNSETTLED, chat_prompt
from ..engine.prompts import tokenizer_of
from ..engine.request import Options, checked_request
from ..model import Model
from ..settings import SAMPLING
from .errors import ApiError, unsupported
from .schemas import ChatBody, Common, CompletionBody, Message


@dataclass(frozen=True)
class ChoiceRequest:
    """One choice of a response."""

    ids: list[int]
    borders: list[int]
    options: Options
    dialect: Dialect
    logprobs: int | None  # alternatives to list
    record: dict[str, Any]  # its prompt, as a prompt set has it


def _messages(given: Sequence[Message]) -> list[dict[str, Any]]:
    """The messages as templates take them: one system message, text for content, and arguments as a mapping."""
    messages: list[dict[str, Any]] = []
    for message in given:
        plain = message.model_dump(exclude_none=True, exclude={"reasoning"})
        plain |= {"role": "system"} if message.role == "developer" else {}
        plain |= {"reasoning_content": message.reasoning} if message.reasoning and not message.reasoning_content else {}
        if plain["role"] == "system" and [earlier["role"] for earlier in messages] == ["system"]:
            messages[0]["content"] += "\n\n" + message.content
        else:  # Qwen's template refuses a later system message
            messages.append(plain | ({"role": "user"} if messages and plain["role"] == "system" else {}))
    return messages


class RequestReader:
    """Turns bodies into choices to decode, on one model and with the server's defaults."""

    def __init__(self, model: Model, defaults: Options, context: int | None) -> None:
        self._model, self._defaults = model, defaults
        self._tokenizer = tokenizer_of(model.checkpoint)
        self.context = min(context or 2**31, model.checkpoint.config.context)
        if context and context > self.context:
            raise MtpError(f"--context is beyond the model's {self.context} tokens; lower it")
        checked_request(model, [0], defaults)

    def _options(self, body: Common, ids: list[int], max_tokens: int | None, choice: int) -> Options:
        if len(ids) >= self.context:
            raise ApiError(
                400,
                f"this model's maximum context length is {self.context} tokens, and the prompt has {len(ids)}; "
                "shorten it",
                "messages" if isinstance(body, ChatBody) else "prompt",
                "context_length_exceeded",
            )
        options: dict[str, Any] = {**self._defaults, "ignore_eos": body.ignore_eos}
        options |= body.model_dump(include=set(SAMPLING), exclude_none=True)
        options |= {"top_k": 0} if body.top_k == -1 else {}  # vLLM's way to turn it off
        options |= {} if body.seed in (None, -1) else {"seed": ((body.seed or 0) + choice) % 2**63}
        options["max_tokens"] = min(max_tokens or options["max_tokens"], self.context - len(ids))
        checked_request(self._model, ids, cast(Options, options))
        return cast(Options, options)

    def _variables(self, body: ChatBody) -> dict[str, Any]:
        given = body.chat_template_kwargs
        if "tools" in given or not isinstance(given.get("enable_thinking", True), bool):
            message = "in chat_template_kwargs, enable_thinking must be true or false, and tools has no place"
            raise ApiError(400, message, "chat_template_kwargs")
        thinking = self._defaults.get("thinking")
        if body.reasoning_effort:
            thinking = body.reasoning_effort not in ("none", "minimal")
        return ({} if thinking is None else {"enable_thinking": thinking}) | given

    def _chat(self, body: ChatBody) -> list[ChoiceRequest]:
        if body.tool_choice not in ("auto", "none"):
            raise unsupported("tool_choice", 'use "auto" or "none"')
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        offered = body.tools if body.tool_choice == "auto" else []
        tools: dict[str, Any] = {"tools": [t.model_dump(exclude_none=True) for t in offered]} if offered else {}
        messages, variables = _messages(body.messages), self._variables(body)
        prompt = chat_prompt(self._tokenizer, messages, variables | tools)
        dialect = Dialect(
            reasoning=prompt.reasoning,
            schemas={tool.function.name: tool.function.parameters for tool in offered},
            stops=list(filter(None, body.stop)),
            one_call=not body.parallel_tool_calls,
        )
        record = {"category": "tools" if tools else "chat", "messages": messages, **tools}
        record |= {"chat_template_kwargs": variables} if variables else {}
        limit, logprobs = body.max_completion_tokens or body.max_tokens, body.top_logprobs if body.logprobs else None
        return [
            ChoiceRequest(
                prompt.ids, prompt.borders, self._options(body, prompt.ids, limit, n), dialect, logprobs, record
            )
            for n in range(body.n)
        ]

    def _completion(self, body: CompletionBody) -> list[ChoiceRequest]:
        dialect, choices = Dialect(chat=False, stops=list(filter(None, body.stop))), []
        logprobs = None if body.logprobs is False else body.logprobs
        for prompt in body.prompt:
            ids = self._tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
            options = [self._options(body, ids, body.max_tokens, n) for n in range(body.n)]
            text = prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)
            record = {"category": "completion", "prompt": text, "raw": True}
            choices += [ChoiceRequest(ids, [len(ids) - UNSETTLED], each, dialect, logprobs, record) for each in options]
        return choices

    def choices(self, body: ChatBody | CompletionBody) -> list[ChoiceRequest]:
        try:
            return self._chat(body) if isinstance(body, ChatBody) else self._completion(body)
        except MtpError as error:
            raise ApiError(400, str(error)) from None
