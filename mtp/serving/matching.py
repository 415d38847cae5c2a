"""Follows a reply through its grammar, with llguidance."""

import re
from collections.abc import Sequence
from functools import partial

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from mtp_kernels.errors import MtpError
from mtp_runtime.checkpoint import Checkpoint

from ..engine.prompts import tokenizer_of
from ..speculation.constraints import Mask
from .gemma_grammar import GEMMA_MARKERS, gemma_grammar
from .grammars import MARKERS, Form, reply_grammar


def _cause(matcher: LLMatcher) -> str:
    return re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error().partition("\n")[0])[:200]


class Matcher:
    """One reply's place in a grammar. It steps through drafts to see what may follow them, then rolls back."""

    def __init__(self, matcher: LLMatcher, vocabulary: int) -> None:
        self._matcher, self._vocabulary = matcher, vocabulary
        self._masks: dict[tuple[int, ...], Mask] = {}  # this round's, which the drafter and the verifier share

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self._vocabulary)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise MtpError(f"the schema cannot be enforced ({_cause(self._matcher)}); simplify it")

    def permitted(self, after: Sequence[int]) -> Mask:
        if (key := tuple(after)) not in self._masks:
            taken = self._matcher.try_consume_tokens(list(after))
            bias = self._matcher.compute_logit_bias()
            self._matcher.rollback(taken)
            self._check()
            self._masks[key] = np.frombuffer(bias, np.uint8, self._vocabulary) > 0
        return self._masks[key]

    def advance(self, tokens: Sequence[int]) -> None:
        self._masks.clear()
        self._matcher.consume_tokens(list(tokens))
        self._check()


class Compiler:
    """Makes matchers for one model. Reading its vocabulary holds up every thread, so that is done at the start."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        tokenizer, self._size = tokenizer_of(checkpoint), checkpoint.config.vocabulary
        is_xml = "<function=" in (tokenizer.template or "")
        self._grammar = gemma_grammar if tokenizer.is_gemmas else partial(reply_grammar, xml=is_xml)
        self._tokens: LLTokenizer | None = None
        self._problem = "it has no stop token"
        if stops := sorted(token for token in checkpoint.stop_ids if token < self._size):
            size = max(self._size, tokenizer.backend.get_vocab_size())
            try:
                self._tokens = LLTokenizer(tokenizer.backend.to_str(), size, stops)
            except ValueError as error:  # requests without a grammar are still served
                self._problem = str(error)[:200]
        self._markers = {text: tokenizer.backend.token_to_id(text) for text in (*MARKERS, *GEMMA_MARKERS)}

    def matcher(self, form: Form, reasoning: bool | None) -> Matcher:
        """One at the start of a reply. See `reply_grammar` for `reasoning`."""
        if (tokens := self._tokens) is None:
            raise MtpError(f"a grammar cannot be used with this model's tokenizer ({self._problem}); leave it out")
        special = {text: t for text, t in self._markers.items() if t is not None and tokens.is_special_token(t)}
        grammar, limits = self._grammar(form, special, reasoning), LLParserLimits(verbose_errors=False)
        matcher = Matcher(LLMatcher(tokens, grammar, log_level=0, limits=limits), self._size)
        matcher.permitted(())  # so that a schema which cannot be enforced is refused before the prefill
        return matcher
