"""`mtp chat`: a conversation in the terminal."""

import contextlib
import os
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from mtp_kernels.errors import MtpError
from mtp_runtime.vision.images import Image, as_image

from ..engine.generation import Generation, decode_round
from ..engine.images import attached
from ..engine.prefixes import Prefixes
from ..engine.prompts import tokenizer_of
from ..engine.request import Options
from ..model import Model
from ..terminal import note, prefill_progress, printable
from .parser import Dialect, Text
from .prompting import chat_prompt, with_its_images
from .reply import Reply

_HELP = (
    "/reset starts again, /image FILE adds an image to the next question, /quit or Ctrl-D leaves, "
    "Ctrl-C stops a reply, and a final \\ continues a line"
)
_DIM, _GREEN = "2", "32"


@contextlib.contextmanager
def _interruptions() -> Iterator[list[int]]:
    """Notes a Ctrl-C, so that the round can end and the state stay whole. A second one does not wait."""
    seen: list[int] = []

    def notice(number: int, frame: Any) -> None:
        seen.append(number)
        signal.signal(signal.SIGINT, before)

    before = signal.signal(signal.SIGINT, notice)
    try:
        yield seen
    finally:
        signal.signal(signal.SIGINT, before)


class Session:
    def __init__(
        self,
        model: Model,
        options: Options,
        system: str | None,
        color: bool,
        prefix_bytes: int,
        images: Sequence[Image] = (),
    ) -> None:
        self._model, self._options, self._color = model, options, color
        self._tokenizer, self._prefixes = tokenizer_of(model.checkpoint), Prefixes(prefix_bytes)
        self._opening = [{"role": "system", "content": system}] if system else []
        self._messages: list[dict[str, Any]] = list(self._opening)
        self._images = list(images)  # that go with the next question
        self._variables = {} if options.get("thinking") is None else {"enable_thinking": options["thinking"]}
        self._start("Hello")  # so that a bad setting shows before the first question

    def _asking(self, question: str) -> dict[str, Any]:
        parts = [{"type": "image", "image": image} for image in self._images]
        return {"role": "user", "content": [*parts, {"type": "text", "text": question}] if parts else question}

    def _add_image(self, typed: str) -> None:
        """Takes a path as it is typed, or as a terminal writes that of a file which is dropped on it."""
        path = typed if os.path.lexists(typed) else re.sub(r"\\(.)", r"\1", typed.strip("'\""))
        self._images.append(as_image(path))
        try:
            self._start("Hello")
        except MtpError:
            self._images.pop()
            raise

    def _start(self, question: str) -> tuple[Reply, list[int]]:
        chat, checkpoint = attached([*self._messages, self._asking(question)]), self._model.checkpoint
        vision = checkpoint.vision if chat.images else None
        prompt = chat_prompt(self._tokenizer, chat.messages, self._variables, checkpoint.config.context)
        prompt = with_its_images(prompt, chat, vision, checkpoint.config.context) if vision else prompt
        generation = Generation(self._model, prompt.ids, **self._options)
        return Reply(generation, self._tokenizer, Dialect(reasoning=prompt.reasoning)), prompt.borders

    def _show(self, reply: Reply, said: dict[str, str]) -> None:
        """Prints what is new, with reasoning on standard error. All of a round's tokens but the last were drafts."""
        for index, parts in reply.read():
            drafted = self._color and index < len(reply.generation.token_ids) - 1
            for kind, text in (part for part in parts if isinstance(part, Text)):
                if kind == "content" and said["reasoning"] and not said["content"]:
                    print("\n", file=sys.stderr, flush=True)
                said[kind] += text
                file = sys.stderr if kind == "reasoning" else sys.stdout
                style = ";".join([_DIM] * (kind == "reasoning" and file.isatty()) + [_GREEN] * drafted)
                print(
                    f"\x1b[{style}m{printable(text)}\x1b[0m" if style else printable(text),
                    end="",
                    file=file,
                    flush=True,
                )

    def answer(self, question: str) -> None:
        reply, borders = self._start(question)
        generation, said = reply.generation, {"reasoning": "", "content": ""}
        with self._model.ops.running(), _interruptions() as interrupted:
            with prefill_progress() as progress:
                for done in generation.prefill(self._prefixes, borders):
                    progress(done - generation.cached, len(generation.request.prompt_ids) - generation.cached)
                    if interrupted and not generation.token_ids:
                        return note("stopped")
            self._show(reply, said)
            while not (generation.done or interrupted):
                decode_round([generation])
                self._show(reply, said)
            print(flush=True)
            generation.raise_failure()
            generation.keep(self._prefixes)
        answered = {"role": "assistant", "content": said["content"], "reasoning_content": said["reasoning"]}
        self._messages += [self._asking(question), answered]
        self._images = []
        result, acceptance = generation.result(), generation.acceptance
        figures = [f"{reply.tokens} tokens" + (f" at {result.decode_tok_s:.1f} tok/s" if result.decode_tok_s else "")]
        if acceptance.rate is not None:
            figures.append(f"{result.accepted} of {result.drafted} drafts accepted ({acceptance.rate:.0%})")
        figures.append(f"{generation.cached} of {len(result.prompt_ids)} prompt tokens reused")
        ending = {"length": ["cut at the token limit"], None: ["stopped"]}.get(reply.finish_reason, [])
        note(f"[{'; '.join(figures + ending)}]")

    def run(self) -> None:
        if interactive := sys.stdin.isatty():
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401 - it gives `input` line editing
            note(_HELP)
        else:
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")  # type: ignore[union-attr]
        while True:
            try:
                question = input("> " * interactive).rstrip("\r")
                with contextlib.suppress(EOFError):
                    while question.endswith("\\"):
                        question = question[:-1]
                        question += "\n" + input(". " * interactive).rstrip("\r")
            except EOFError:
                return
            except KeyboardInterrupt:
                if not interactive:
                    raise
                note("\n/quit or Ctrl-D leaves")
                continue
            command = question.strip().lower()
            if command in ("/quit", "/exit"):
                return
            if command == "/reset":
                self._messages, self._images = list(self._opening), []
            elif re.fullmatch("/[a-z]+", command):
                note(_HELP)
            elif command:
                try:
                    if command.startswith("/image "):
                        self._add_image(question.strip()[len("/image") :].strip())
                    else:
                        self.answer(question)
                except MtpError as error:
                    if not interactive:
                        raise
                    note(f"error: {error}; /reset starts again")
