"""From a record with any fields to its prompt, its reference answers and its id."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, cast

from mtp_kernels.errors import MtpError
from mtp_runtime.vision.images import is_remote
from mtp_runtime.vision.parts import image_parts

from .images import field_images, shortened, with_field_images
from .messages import KNOWN_ROLES, Messages, as_messages, folded, is_message, without_answer

FORMAT_VERSION = 1  # of the lines that `mtp serve --record` writes
Content = str | Messages | list[int]
CHATS = ("messages", "conversations", "conversation")
PROMPT_FIELDS = ("turns", "prompt", *CHATS, "prompt_ids", "instruction", "question")  # the first with a value is used
REQUESTS = ("body", "request")  # where batch files and logs put one
_IDS = ("id", "question_id", "task_id", "prompt_id", "custom_id", "unique_id", "uid", "idx")
_ANSWERS = ("reference", "answer", "output", "response", "completion", "canonical_solution", "solution", "target")
_SYSTEMS = ("system", "system_prompt")
_MASK = "FULL BENCHMARK DATA SHOULD BE FETCHED"  # SPEED-Bench's, for text that it may not pass on


@dataclass(frozen=True)
class PromptRecord:
    place: str  # in its source, such as "line 3"
    category: str
    content: Content
    later_turns: tuple[str, ...] = ()  # what the user says after each answer
    raw: bool = False  # it skips the chat template, whatever the arm says
    variables: dict[str, Any] = field(default_factory=dict)  # for the template, such as `tools`
    id: str | None = None
    references: tuple[str | None, ...] = ()  # the source's own answers, by turn
    fields: str | None = None  # all but the prompt, as a JSON object

    @property
    def is_ids(self) -> bool:
        return isinstance(self.content[0], int)

    @property
    def messages(self) -> Messages:
        """Its content, if that is messages."""
        return [] if isinstance(self.content, str) or self.is_ids else cast(Messages, self.content)

    @property
    def has_images(self) -> bool:
        return bool(image_parts(self.messages))

    @property
    def text(self) -> str:
        content = shortened(self.messages) if self.has_images else self.content
        return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


def _has_value(value: Any) -> bool:
    return bool(value and not value.isspace()) if isinstance(value, str) else value not in (None, [], {})


def _as_text(value: Any) -> str | None:
    if not _has_value(value):
        return None
    if isinstance(value, float) and value.is_integer():  # as a frame has the whole numbers of a column with gaps
        return str(int(value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _stored(value: Any) -> str | None:
    """As `_as_text`, with any half characters as escapes, since Parquet cannot hold them."""
    text = _as_text(value)
    return text and text.encode(errors="backslashreplace").decode()


def _first(fields: dict[str, Any], names: tuple[str, ...]) -> str:
    """The first of those names that has a value, or an empty one."""
    return next((name for name in names if name in fields and _has_value(fields[name])), "")


def _variables(fields: dict[str, Any]) -> dict[str, Any]:
    tools, variables = fields.get("tools"), fields.get("chat_template_kwargs")
    variables = dict(variables) if isinstance(variables, dict) else {}
    if isinstance(effort := fields.get("reasoning_effort"), str) and "messages" in fields:
        variables.setdefault("reasoning_effort", effort)
    # Other data sets use this name for other things, such as a list of tools' names.
    return variables | ({"tools": tools} if tools and isinstance(tools, list) and isinstance(tools[0], dict) else {})


def _chat(items: list[Any], fields: dict[str, Any]) -> tuple[Content, list[str], str | None]:
    """A conversation's opening, the user's later turns, and its reference answer."""
    messages = as_messages(items)
    if fields.get("format_version") == FORMAT_VERSION:  # a recording: just what the model was sent
        return messages, [], None
    messages, answer = without_answer(messages)
    roles = [message["role"] for message in messages]
    start = next((at for at, role in enumerate(roles) if role != "system"), len(roles))
    if start > 1:  # templates have a place for one
        messages[:start] = [messages[0] | {"content": "\n\n".join(m["content"] for m in messages[:start])}]
    later = roles[start + 1 :]
    # With no answer between them, the user's messages are turns to come; but a request to a model was sent whole.
    are_turns = later and set(roles[start:]) == {"user"} and not image_parts(messages[start + 1 :])
    if are_turns and answer is None and "model" not in fields:
        return messages[: -len(later)], [message["content"] for message in messages[-len(later) :]], None
    return (messages if start < len(roles) or answer is None else []), [], answer


def _token_ids(value: Any) -> list[int]:
    """The ids, which a table may have made floats or text of."""
    if value and isinstance(value, list) and set(map(type, value)) == {int}:
        return value
    words = [str(token).removesuffix(".0") for token in value] if isinstance(value, list) else []
    if not (words and all(word.isascii() and word.isdigit() and len(word) < 10 for word in words)):
        raise MtpError("`prompt_ids` is not a list of token ids; give whole numbers, such as [1, 2, 3]")
    return list(map(int, words))


def _prompt(value: Any, fields: dict[str, Any]) -> tuple[Content, list[str], str | None] | None:
    """As `_chat`, from a field of any form. None if it holds no prompt."""
    turns = value if isinstance(value, list) else [value]
    if not turns:
        return None
    if all(isinstance(turn, str) and _has_value(turn) for turn in turns):
        return turns[0], turns[1:], None
    if isinstance(value, list) and set(map(type, value)) == {int}:
        return value, [], None
    return _chat(turns, fields) if is_message(turns[0]) else None


class RecordReader:
    """Makes prompts of one source's records, and counts what the user should hear about them."""

    def __init__(self, prompt_field: str | None) -> None:
        self._named = prompt_field and prompt_field.strip().lower()
        self.remarks = Counter[str]()

    def _no_prompt(self, fields: dict[str, Any]) -> MtpError:
        if name := next((name for name in ([self._named] if self._named else PROMPT_FIELDS) if name in fields), None):
            return MtpError(f"there is no prompt in `{name}`; give it text, or a list of turns, messages or token ids")
        wanted = f"`{self._named:.60}`" if self._named else "prompt"
        return MtpError(f"there is no {wanted}; name one of its fields with --prompt-field: {', '.join(fields):.200}")

    def _field(self, fields: dict[str, Any]) -> str:
        if self._named:
            return self._named
        name = _first({key: value for key, value in fields.items() if isinstance(value, str | list)}, PROMPT_FIELDS)
        name = name or _first(fields, PROMPT_FIELDS)
        if name == "instruction" and _first(fields, ("question",)):
            raise MtpError("`instruction` and `question` could each be the prompt; name one with --prompt-field")
        if not name and isinstance(items := fields.get("input"), list) and items and is_message(items[0]):
            return "input"  # as OpenAI's Responses API has messages
        return name

    def _completed(self, name: str, content: Content, fields: dict[str, Any]) -> tuple[Content, str | None]:
        """The opening with the other fields that belong in it, and any answer that they hold."""
        answer, system, chat = None, _first(fields, _SYSTEMS), _first(fields, CHATS)
        if name == "instruction" and isinstance(content, str) and (given := _first(fields, ("input", "context"))):
            content = f"{content}\n\n{_as_text(fields[given])}"
        if name == "question" and (unsent := _first(fields, ("context", "passage", "choices", "options"))):
            self.remarks[f"`question` is sent without `{unsent}`; join them in `prompt`, or give --prompt-field"] += 1
        if name in ("prompt", "turns"):
            if chat and isinstance(items := fields[chat], list) and is_message(items[0]):
                if is_message(items[-1]) and len(items) <= 2 and _says_only(items, content):
                    answer = without_answer(as_messages(items))[1]
                else:
                    self.remarks[f"`{name}` is sent, and `{chat}` says more; choose one with --prompt-field"] += 1
            if system:
                self.remarks[
                    f"`{name}` is sent without `{system}`; put both in `messages`, or give --prompt-field"
                ] += 1
        elif system and isinstance(fields[system], str) and name != "prompt_ids":
            messages: Any = [{"role": "user", "content": content}] if isinstance(content, str) else content
            if messages and is_message(messages[0]) and messages[0]["role"] != "system":
                content = [{"role": "system", "content": fields[system]}, *messages]
        return content, answer

    def _with_images(self, content: Content, fields: dict[str, Any]) -> tuple[Content, str]:
        """The opening with the images of any field that holds some, and that field's name."""
        name, sources = field_images(fields)
        if any(map(is_remote, sources)):
            self.remarks[f"`{name}` is not sent, as nothing is fetched; download the image, and give its path"] += 1
            name, sources = "", []
        messages: Any = [{"role": "user", "content": content}] if isinstance(content, str) else content
        if sources and (fields.get("raw") is True or isinstance(messages[0], int)):
            raise MtpError(f"a raw prompt or token ids cannot hold `{name}`; give a question, or remove that field")
        return (
            (with_field_images(messages, sources), name * bool(sources))
            if sources or image_parts(messages)
            else (content, "")
        )

    def read(self, record: Any, place: str) -> PromptRecord | None:
        """The record's prompt, or None if it is one of those that a published set has with nothing to ask."""
        if isinstance(record, str) and not self._named and _has_value(record) and record.isascii():
            return PromptRecord(place, "general", record)
        record = record if isinstance(record, dict) else {"prompt": record}
        for key in [key for key in REQUESTS if isinstance(record.get(key), dict)]:
            if not _first(folded(record), PROMPT_FIELDS):
                record = {name: value for name, value in record.items() if name != key} | record[key]
        fields = folded(record)
        fields.pop("", None)  # such as a frame's index
        if isinstance(version := fields.get("format_version"), int) and version > FORMAT_VERSION:
            raise MtpError(f"format version {version} is newer than this release reads; update mtp-bench")
        name = self._field(fields)
        value = _token_ids(fields.get(name)) if name == "prompt_ids" else fields.get(name)
        if not (prompt := _prompt(value, fields) if name else None):
            if fields.get("conversations") != []:
                raise self._no_prompt(fields)
            prompt = [], [], None
        content, later, answer = prompt
        if not content:
            self.remarks["a conversation in which the user says nothing is left out"] += 1
            return None
        if not self._named:
            content, stated = self._completed(name, content, fields)
            answer = answer or stated
        content, with_images = self._with_images(content, fields)
        answers = answer or fields.get(_first(fields, tuple(key for key in _ANSWERS if key != name)))
        by_turn = isinstance(answers, list) and isinstance(fields[name], list) and len(answers) == 1 + len(later)
        others = {
            key: value for key, value in record.items() if str(key).strip().lower() not in (name, with_images or name)
        }
        found = PromptRecord(
            place,
            str(fields["category"]).strip() if _has_value(fields.get("category")) else "general",
            content,
            tuple(later),
            fields.get("raw") is True,
            _variables(fields),
            _stored(fields.get(_first(fields, _IDS))),
            tuple(map(_stored, answers if by_turn and isinstance(answers, list) else [answers])),
            _stored(others),
        )
        return self._checked(found)

    def _checked(self, prompt: PromptRecord) -> PromptRecord | None:
        texts = (prompt.text, *prompt.later_turns)
        if any(_MASK in text[:200] for text in texts):
            self.remarks["a placeholder is left out; SPEED-Bench's own script fetches the text"] += 1
            return None
        messages = prompt.messages
        if any(message["role"] not in KNOWN_ROLES for message in messages):
            self.remarks[
                "a message has a role that chat templates may not know; use system, user, assistant or tool"
            ] += 1
        if any(message["role"] == "user" and not str(message["content"]).strip() for message in messages):
            self.remarks["a message of the user's is empty, and is sent so"] += 1
        try:
            "".join((prompt.category, *texts)).encode()
        except UnicodeEncodeError:
            raise MtpError("the text is not valid Unicode; remove its half characters") from None
        return prompt


def _says_only(items: list[Any], text: Content) -> bool:
    try:
        return [(m["role"], m["content"]) for m in without_answer(as_messages(items))[0]] == [("user", text)]
    except MtpError:  # a field that is not used need not be sound
        return False
