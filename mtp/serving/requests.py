"""From a checked body to the sequences to decode. This touches no back end, so any thread may run it."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from mtp_kernels.errors import MtpError, MtpWarning
from mtp_runtime.checkpoint import Checkpoint
from mtp_runtime.tokenizer import PromptTooLong
from mtp_runtime.vision.config import Vision
from mtp_runtime.vision.images import Image, from_data_url
from mtp_runtime.vision.parts import url_part, with_more_images

from ..chat.gemma import tags_of
from ..chat.parser import Dialect
from ..chat.prompting import UNSETTLED, ChatPrompt, chat_prompt, with_its_images
from ..engine.images import attached
from ..engine.prompts import tokenizer_of
from ..engine.request import Options, checked_request
from ..model import Model, checked_ids
from ..settings import SAMPLING
from ..speculation.constraints import Constraints
from .errors import ApiError
from .grammars import Form
from .matching import Compiler, Matcher
from .schemas import ChatBody, Common, CompletionBody, Message, Tool

MOST_PROMPT_TOKENS = 500_000  # in all of a list of prompts
MOST_SCORES = 500_000  # log probabilities of echoed prompts in one response, the alternatives' included


@dataclass(frozen=True)
class Rules:
    """What binds the tokens of all a request's choices."""

    bias: dict[int, float]
    least: int
    matcher: Matcher | None  # at the start of a reply
    record: dict[str, Any]  # the fields that asked for them

    def constraints(self, checkpoint: Checkpoint) -> Constraints:
        grammar = self.matcher and self.matcher.copy()
        return Constraints(checkpoint.config.vocabulary, checkpoint.stop_ids, self.bias, self.least, grammar)


@dataclass(frozen=True)
class ChoiceRequest:
    """One choice of a response."""

    ids: list[int]
    borders: list[int]
    options: Options
    dialect: Dialect
    logprobs: int | None  # alternatives to list
    record: dict[str, Any]  # its prompt, as a prompt set has it
    rules: Rules | None
    echo: str | None = None  # the prompt's text, if the response begins with it
    only_prompt: bool = False  # it wants no new token
    caches: bool = True  # it may start from a snapshot, and leave some
    reports_rounds: bool = False


def _messages(given: Sequence[Message]) -> list[dict[str, Any]]:
    """The messages as templates take them: one system message, text for content, and arguments as a mapping."""
    messages: list[dict[str, Any]] = []
    for message in given:
        plain = message.model_dump(exclude_none=True, exclude={"refusal", "function_call"})
        plain["role"] = {"developer": "system", "function": "tool"}.get(message.role, message.role)
        plain["content"] = message.content or message.refusal or ""
        if thought := message.reasoning_content or message.reasoning:  # templates read one name or the other
            plain |= {"reasoning_content": thought, "reasoning": message.reasoning or thought}
        if message.function_call and not message.tool_calls:
            plain["tool_calls"] = [{"type": "function", "function": message.function_call.model_dump()}]
        if plain["role"] == "system" and not isinstance(message.content, str):
            raise ApiError(400, "a system message cannot hold an image; put it in a user's message", "messages")
        if plain["role"] == "system" and len(messages) == 1 and messages[0]["role"] == "system":
            messages[0]["content"] += "\n\n" + str(message.content)
        else:  # Qwen's template refuses a later system message
            messages.append(plain | ({"role": "user"} if messages and plain["role"] == "system" else {}))
    return messages


def _tools(body: ChatBody) -> tuple[list[Tool], Form | None]:
    """The tools to show the model, and the form that the reply must have, if any."""
    if body.tools and body.functions:
        raise ApiError(400, "give tools or functions, not both", "functions")
    choice, schema = body.tool_choice or body.function_call, body.answer_schema
    mode = choice.mode if choice else "auto"
    offered = [] if mode == "none" else body.tools or [Tool(function=function) for function in body.functions]
    schemas = {tool.function.name: tool.function.parameters for tool in offered}
    named = [each.function.name for each in choice.tools] if choice and choice.tools is not None else None
    if unknown := [name for name in named or () if name not in schemas]:
        raise ApiError(400, f"tool_choice names {unknown[0]!r:.80}, which is not in tools; add it there", "tool_choice")
    callable_ = schemas if named is None else {name: schemas[name] for name in named}
    if mode == "required":
        if not callable_:
            raise ApiError(400, "tool_choice requires a call, and there is no tool to call; add one", "tool_choice")
        return offered, Form(tools=callable_, one_call=bool(choice and choice.one) or not body.many_calls)
    if schema is None and named is None and not any(tool.function.strict for tool in offered):
        return offered, None
    return offered, Form(schema, schema is None, callable_, not body.many_calls)


class RequestReader:
    """Turns bodies into choices to decode, on one model and with the server's defaults."""

    def __init__(self, model: Model, defaults: Options, context: int | None, images: Sequence[Image] = ()) -> None:
        self._model, self._defaults = model, defaults
        self._tokenizer = tokenizer_of(model.checkpoint)
        self.context = min(context or 2**31, model.checkpoint.config.context)
        if context and context > self.context:
            raise MtpError(f"--context is beyond the model's {self.context} tokens; lower it")
        checked_request(model, [0], defaults)
        self._compiler = Compiler(model.checkpoint)
        self._images = [url_part(image.data_url) for image in images]
        self._vision: Vision | str  # or why there is none. It is found now, so that no request causes a download
        try:
            self._vision = model.checkpoint.vision
        except MtpError as error:
            self._vision = str(error)
        if images:
            self._chat_prompt(with_more_images([{"role": "user", "content": "Hello"}], self._images), {})

    def _chat_prompt(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> ChatPrompt:
        chat = attached(messages, opener=from_data_url)
        if not chat.images:
            return chat_prompt(self._tokenizer, messages, variables, self.context)
        if isinstance(self._vision, str):
            raise ApiError(400, self._vision, "messages")
        prompt = chat_prompt(self._tokenizer, chat.messages, variables, self.context)
        return with_its_images(prompt, chat, self._vision, self.context)

    def _too_long(self, body: Common, count: int | None = None) -> ApiError:
        return ApiError(
            400,
            f"this model's maximum context length is {self.context} tokens, and the prompt has {count or 'more'}; "
            "shorten it",
            "messages" if isinstance(body, ChatBody) else "prompt",
            "context_length_exceeded",
        )

    def _options(self, body: Common, ids: list[int], max_tokens: int | None) -> Options:
        if len(ids) + (max_tokens != 0) > self.context:
            raise self._too_long(body, len(ids))
        if max_tokens is not None and body.min_tokens > max_tokens:
            raise ApiError(400, "min_tokens is more than max_tokens; lower it", "min_tokens")
        options: dict[str, Any] = {**self._defaults, "ignore_eos": body.ignore_eos}
        options |= body.model_dump(include=set(SAMPLING), exclude_none=True)
        options |= {"top_k": 0} if body.top_k == -1 else {}  # vLLM's way to turn it off
        if body.block_size is not None:
            options |= {"block_size": body.block_size} | ({"tree_nodes": None} if body.block_size == 1 else {})
        options |= {} if body.seed in (None, -1) else {"seed": (body.seed or 0) % 2**63}
        wanted = max(options["max_tokens"], body.min_tokens) if max_tokens is None else max_tokens
        options["max_tokens"] = max(1, min(wanted, self.context - len(ids)))
        checked_request(self._model, ids[:1], cast(Options, options))
        return cast(Options, options)

    def _rules(self, body: Common, form: Form | None, reasoning: bool | None = False) -> Rules | None:
        bias, last = (
            {int(key): value for key, value in body.logit_bias.items()},
            self._model.target.config.vocabulary - 1,
        )
        if max(bias, default=0) > last:
            raise ApiError(400, f"logit_bias has token {max(bias)}; use ids from 0 to {last}", "logit_bias")
        if form and body.ignore_eos:
            message = "response_format, tool_choice and strict tools need a reply that can end; leave out ignore_eos"
            raise ApiError(400, message, "ignore_eos")
        record = {"logit_bias": bias, "min_tokens": body.min_tokens, "grammar": form and form._asdict()}
        if not (record := {name: value for name, value in record.items() if value}):
            return None
        try:
            return Rules(bias, body.min_tokens, form and self._compiler.matcher(form, reasoning), record)
        except MtpError as error:
            param = "response_format" if form and form.schema is not None else "tools"
            raise ApiError(400, f"{param}: {error}", param) from None

    def _chat_rules(self, body: ChatBody, form: Form | None, prompt: ChatPrompt) -> Rules | None:
        """Its rules. A tool's `strict` alone is held to where it can be, and never gets a request refused."""
        try:
            return self._rules(body, form, self._reasoning(prompt))
        except ApiError as error:
            choice = body.tool_choice or body.function_call
            if body.answer_schema is not None or (choice and (choice.mode == "required" or choice.tools is not None)):
                raise
            rules = self._rules(body, None)
            warnings.warn(f"a tool's `strict` is not enforced: {error}", MtpWarning, stacklevel=2)
            return rules

    def _variables(self, body: ChatBody) -> dict[str, Any]:
        given = body.chat_template_kwargs
        if "tools" in given or not isinstance(given.get("enable_thinking", True), bool):
            message = "in chat_template_kwargs, enable_thinking must be true or false, and tools has no place"
            raise ApiError(400, message, "chat_template_kwargs")
        thinking = self._defaults.get("thinking")
        if effort := body.reasoning_effort:
            return {"enable_thinking": effort not in ("none", "minimal"), "reasoning_effort": effort} | given
        return ({} if thinking is None else {"enable_thinking": thinking}) | given

    def _reasoning(self, prompt: ChatPrompt) -> bool | None:
        """Whether the prompt has opened the reasoning. None if it leaves that to a model that can."""
        tags = tags_of(self._tokenizer)
        closed = self._tokenizer.decode(prompt.ids[-16:]).rstrip().endswith(tags.thought)
        can_open = tags.think in (self._tokenizer.template or "")
        return prompt.reasoning if prompt.reasoning or closed or not can_open else None

    def _chat(self, body: ChatBody) -> list[ChoiceRequest]:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        offered, form = _tools(body)
        tools: dict[str, Any] = {"tools": [t.model_dump(exclude_none=True) for t in offered]} if offered else {}
        messages, variables = _messages(body.messages), self._variables(body)
        messages = with_more_images(messages, self._images) if self._images else messages
        prompt = self._chat_prompt(messages, variables | tools)
        dialect = Dialect(
            reasoning=prompt.reasoning,
            schemas={tool.function.name: tool.function.parameters for tool in offered},
            stops=list(filter(None, body.stop)),
            one_call=not body.many_calls,
        )
        record = {"category": "tools" if tools else "chat", "messages": messages, **tools}
        record |= {"chat_template_kwargs": variables} if variables else {}
        options = self._options(body, prompt.ids, body.max_completion_tokens or body.max_tokens)
        logprobs, rules = body.top_logprobs if body.logprobs else None, self._chat_rules(body, form, prompt)
        return [ChoiceRequest(prompt.ids, prompt.borders, options, dialect, logprobs, record, rules)]

    def _prompt_ids(self, body: CompletionBody, logprobs: int | None) -> list[list[int]]:
        """Each prompt's ids. It stops at the first that takes the request over a limit."""
        listed, total, encode = list[list[int]](), 0, self._tokenizer.encode
        for prompt in body.prompt:
            ids = encode(prompt, body.add_special_tokens, self.context) if isinstance(prompt, str) else prompt
            if len(ids) > self.context:
                raise self._too_long(body, len(ids))
            total += len(ids)
            if listed and total > MOST_PROMPT_TOKENS:
                raise ApiError(400, f"the prompts have over {MOST_PROMPT_TOKENS:,} tokens; send fewer", "prompt")
            if body.echo and logprobs is not None and total * body.per_prompt * (1 + logprobs) > MOST_SCORES:
                message = f"echo would give over {MOST_SCORES:,} log probabilities; lower logprobs, or send less"
                raise ApiError(400, message, "logprobs")
            listed.append(checked_ids(self._model.checkpoint, ids))
        return listed

    def _completion(self, body: CompletionBody) -> list[ChoiceRequest]:
        if body.per_prompt > body.n and body.stream:
            raise ApiError(400, "the best choices are known only at the end; leave out best_of or stream", "best_of")
        dialect, choices = Dialect(chat=False, stops=list(filter(None, body.stop))), []
        logprobs = None if body.logprobs is False else body.logprobs
        rules = self._rules(body, None if (schema := body.answer_schema) is None else Form(schema))
        recorded = 0 if logprobs is None and body.per_prompt > body.n else logprobs  # they rank the choices
        for prompt, ids in zip(body.prompt, self._prompt_ids(body, recorded), strict=True):
            options, borders = self._options(body, ids, body.max_tokens), [len(ids) - UNSETTLED]
            echo = (prompt if isinstance(prompt, str) else self._tokenizer.decode(ids)) if body.echo else None
            record: dict[str, Any] = {"category": "completion"}
            as_text = isinstance(prompt, str) and body.add_special_tokens
            record |= {"prompt": prompt, "raw": True} if as_text else {"prompt_ids": ids}
            choices.append(
                ChoiceRequest(ids, borders, options, dialect, recorded, record, rules, echo, body.max_tokens == 0)
            )
        return choices

    def choices(self, body: ChatBody | CompletionBody) -> list[ChoiceRequest]:
        """The sequences, prompt by prompt. With a seed, each of a prompt's has the one after the last's."""
        try:
            firsts = self._chat(body) if isinstance(body, ChatBody) else self._completion(body)
        except PromptTooLong:
            raise self._too_long(body) from None
        except MtpError as error:
            raise ApiError(400, str(error)) from None
        if body.return_rounds and len(firsts) * body.per_prompt > 1:
            raise ApiError(400, "return_rounds is for one choice of one prompt; ask for one", "return_rounds")
        firsts = [replace(first, caches=body.cache_prompt, reports_rounds=body.return_rounds) for first in firsts]
        return [_reseeded(first, n) for first in firsts for n in range(body.per_prompt)]


def _reseeded(choice: ChoiceRequest, step: int) -> ChoiceRequest:
    seed = choice.options.get("seed")
    return choice if seed is None else replace(choice, options=choice.options | {"seed": (seed + step) % 2**63})
